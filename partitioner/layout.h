// A Layout says which rank is which partition of which replica.
#pragma once

#include <vector>

#include "proto/config.pb.h"

namespace pipewright {

class Layout {
 public:
  Layout(const proto::Config& resolved, int ranks);

  int partitions() const;
  int replicas() const;
  int rank_of(int partition, int replica) const;
  int partition_of(int rank) const;
  int replica_of(int rank) const;

  // Returns one replica's ranks, indexed by partition.
  std::vector<int> pipeline(int replica) const;
  // Returns the ranks of these partitions in every replica, in rising order.
  std::vector<int> ranks_of(const std::vector<int>& partitions) const;

 private:
  int partitions_;
  int replicas_;
  bool spread_;
};

}  // namespace pipewright
