#include "scheduler/messages.h"

#include "scheduler/timeline.h"

namespace pipewright {

Schedule add_messages(const Workload& workload, const Schedule& order) {
  using enum Action::Kind;
  Schedule schedule;
  schedule.ranks.resize(workload.ranks());
  for (const TimedAction& timed : time_actions(workload, order)) {
    const Action& action = timed.action;
    const bool forward = action.kind == kForward;
    const int rank = workload.rank_of(action.stage);
    schedule.ranks[rank].push_back(action);
    for (const int peer : workload.consumers(action)) {
      const int peer_rank = workload.rank_of(peer);
      if (peer_rank == rank) continue;
      schedule.ranks[rank].push_back({forward ? kSendValues : kSendGradients, action.stage, action.microbatch, peer});
      schedule.ranks[peer_rank].push_back(
          {forward ? kReceiveValues : kReceiveGradients, peer, action.microbatch, action.stage});
    }
  }
  return schedule;
}

}  // namespace pipewright
