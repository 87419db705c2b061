#include "partitioner/layout.h"

#include <absl/log/absl_check.h>

#include <algorithm>

namespace pipewright {

Layout::Layout(const proto::Config& resolved, int ranks)
    : partitions_(resolved.partitions()), spread_(resolved.placement_strategy() == proto::Config::SPREAD) {
  ABSL_CHECK(partitions_ > 0 && ranks > 0 && ranks % partitions_ == 0)
      << partitions_ << " partitions on " << ranks << " ranks";
  replicas_ = ranks / partitions_;
}

int Layout::partitions() const { return partitions_; }

int Layout::replicas() const { return replicas_; }

int Layout::rank_of(int partition, int replica) const {
  return spread_ ? partition * replicas_ + replica : replica * partitions_ + partition;
}

int Layout::partition_of(int rank) const { return spread_ ? rank / replicas_ : rank % partitions_; }

int Layout::replica_of(int rank) const { return spread_ ? rank % replicas_ : rank / partitions_; }

std::vector<int> Layout::pipeline(int replica) const {
  std::vector<int> ranks(partitions_);
  for (int partition = 0; partition < partitions_; ++partition) ranks[partition] = rank_of(partition, replica);
  return ranks;
}

std::vector<int> Layout::ranks_of(const std::vector<int>& partitions) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < partitions_ * replicas_; ++rank) {
    if (std::ranges::find(partitions, partition_of(rank)) != partitions.end()) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace pipewright
