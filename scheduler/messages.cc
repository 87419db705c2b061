#include "scheduler/messages.h"

#include <algorithm>

namespace pipewright {

Schedule add_messages(const Workload& workload, std::vector<TimedAction> timeline) {
  using enum Action::Kind;
  std::ranges::stable_sort(timeline, {}, &TimedAction::finish);
  Schedule schedule;
  schedule.ranks.resize(workload.ranks());
  for (const auto& [action, start, finish] : timeline) {
    const bool forward = action.kind == kForward;
    const int rank = workload.rank_of(action.stage);
    schedule.ranks[rank].push_back(action);
    if (action.kind == kBackwardWeights) continue;
    for (const Workload::Peer& consumer : workload.consumers(action.stage, action.direction())) {
      const int peer = consumer.stage;
      if (workload.rank_of(peer) == rank) continue;
      schedule.ranks[rank].push_back({forward ? kSendValues : kSendGradients, action.stage, action.microbatch, peer});
      schedule.ranks[workload.rank_of(peer)].push_back(
          {forward ? kReceiveValues : kReceiveGradients, peer, action.microbatch, action.stage});
    }
  }
  return schedule;
}

}  // namespace pipewright
