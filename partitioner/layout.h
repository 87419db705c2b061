// A Layout says where each rank is in the grid of replicas, partitions and tensor-parallel ranks.
#pragma once

#include <absl/functional/function_ref.h>

#include <vector>

#include "proto/config.pb.h"

namespace pipewright {

struct Place {
  int partition = 0;
  int replica = 0;
  int tensor_rank = 0;
};

class Layout {
 public:
  Layout(const proto::Config& resolved, int ranks);

  int partitions() const { return sizes_.partition; }
  int replicas() const { return sizes_.replica; }
  int tensor_ranks() const { return sizes_.tensor_rank; }
  // Each run of this many replicas shares one copy of the weights.
  int shards() const { return shards_; }
  // Returns whether a rank may hold only a part of a parameter.
  bool splits_parameters() const { return tensor_ranks() > 1 || shards_ > 1; }

  int rank_of(Place place) const;
  Place place_of(int rank) const;
  // Returns the ranks in rising order. Ranks that differ along one axis alone are then in the order of that axis.
  std::vector<int> ranks_where(absl::FunctionRef<bool(Place)> holds) const;

 private:
  Place sizes_;
  Place strides_;
  int shards_;
};

}  // namespace pipewright
