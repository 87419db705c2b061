#include "partitioner/layout.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <ranges>

#include "proto/config.h"

namespace pipewright {
namespace {

std::string order_of(proto::Config::PlacementStrategy strategy) {
  if (strategy == proto::Config::CLUSTER) return "DPT";
  return strategy == proto::Config::SPREAD ? "TPD" : proto::Config::PlacementStrategy_Name(strategy);
}

}  // namespace

Layout::Layout(const proto::Config& resolved, int ranks)
    : sizes_{resolved.partitions(), proto::replicas_of(resolved, ranks),
             std::max(resolved.tensor_parallel_degree(), 1)},
      shards_(std::max(resolved.sharded_data_parallel_degree(), 1)) {
  const std::string order = order_of(resolved.placement_strategy());
  int stride = 1;
  for (const char letter : std::views::reverse(order)) {
    int Place::* axis = letter == 'D' ? &Place::replica : letter == 'P' ? &Place::partition : &Place::tensor_rank;
    strides_.*axis = stride;
    stride *= sizes_.*axis;
  }
  ABSL_CHECK_EQ(stride, ranks);
}

int Layout::rank_of(Place place) const {
  return place.partition * strides_.partition + place.replica * strides_.replica +
         place.tensor_rank * strides_.tensor_rank;
}

Place Layout::place_of(int rank) const {
  const auto along = [&](int Place::* axis) { return rank / (strides_.*axis) % (sizes_.*axis); };
  return {along(&Place::partition), along(&Place::replica), along(&Place::tensor_rank)};
}

std::vector<int> Layout::ranks_where(absl::FunctionRef<bool(Place)> holds) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < partitions() * replicas() * tensor_ranks(); ++rank) {
    if (holds(place_of(rank))) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace pipewright
