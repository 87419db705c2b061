// Which rank is which partition of which replica.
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

  // One replica's ranks, by partition.
  std::vector<int> pipeline(int replica) const;
  // The ranks of these partitions in every replica, in rising order.
  std::vector<int> ranks_of(const std::vector<int>& partitions) const;

 private:
  int partitions_;
  int replicas_;
  bool spread_;
};

}  // namespace pipewright
