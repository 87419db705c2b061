#include "scheduler/generators.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <functional>

namespace pipewright {

Schedule order_forwards(const Workload& workload) {
  Schedule order;
  order.ranks.resize(workload.ranks());
  for (int microbatch = 0; microbatch < workload.microbatches(); ++microbatch) {
    for (int stage = 0; stage < workload.stages(); ++stage) {
      order.ranks[workload.rank_of(stage)].push_back({Action::Kind::kForward, stage, microbatch});
    }
  }
  return order;
}

Schedule order_training(const Workload& workload, std::span<const int> in_flight) {
  ABSL_CHECK_EQ(std::ssize(in_flight), workload.stages());
  ABSL_CHECK(std::ranges::is_sorted(in_flight, std::greater()));
  Schedule order;
  order.ranks.resize(workload.ranks());
  for (int stage = 0; stage < workload.stages(); ++stage) {
    std::vector<Action>& actions = order.ranks[workload.rank_of(stage)];
    ABSL_CHECK(actions.empty()) << "rank " << workload.rank_of(stage) << " has several stages";
    for (int forwards = 0, backwards = 0; backwards < workload.microbatches();) {
      if (forwards < workload.microbatches() && forwards - backwards < in_flight[stage]) {
        actions.push_back({Action::Kind::kForward, stage, forwards++});
      } else {
        actions.push_back({Action::Kind::kBackward, stage, backwards++});
      }
    }
  }
  return order;
}

std::vector<int> one_forward_one_backward(int stages, int cap) {
  std::vector<int> in_flight(stages);
  for (int stage = 0; stage < stages; ++stage) in_flight[stage] = std::min(stages - stage, cap);
  return in_flight;
}

}  // namespace pipewright
