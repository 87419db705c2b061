#include "tests/scheduler/blocking_transport.h"

#include <absl/strings/str_cat.h>

#include <set>
#include <vector>

namespace pipewright {
namespace {

using enum Action::Kind;

bool is_send(const Action& action) { return action.kind == kSendValues || action.kind == kSendGradients; }
bool is_receive(const Action& action) { return action.kind == kReceiveValues || action.kind == kReceiveGradients; }

// What must have happened on this action's own rank.
std::vector<Action> needs(const Action& action, std::span<const int> rank_of_stage, std::span<const Link> links) {
  const auto [kind, stage, microbatch, peer] = action;
  std::vector<Action> needed;
  if (kind == kSendValues || kind == kBackward) needed.push_back({kForward, stage, microbatch});
  if (kind == kSendGradients) needed.push_back({kBackward, stage, microbatch});
  for (const auto [from, to] : links) {
    const bool local = rank_of_stage[from] == rank_of_stage[to];
    if (kind == kForward && to == stage) {
      needed.push_back(local ? Action{kForward, from, microbatch} : Action{kReceiveValues, to, microbatch, from});
    } else if (kind == kBackward && from == stage) {
      needed.push_back(local ? Action{kBackward, to, microbatch} : Action{kReceiveGradients, from, microbatch, to});
    }
  }
  return needed;
}

}  // namespace

std::string run_on_blocking_transport(const Schedule& schedule, std::span<const int> rank_of_stage,
                                      std::span<const Link> links) {
  const int ranks = static_cast<int>(schedule.ranks.size());
  std::vector<size_t> positions(ranks);
  const auto next = [&](int rank) {
    return positions[rank] < schedule.ranks[rank].size() ? &schedule.ranks[rank][positions[rank]] : nullptr;
  };

  std::set<Action> done;
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < ranks; ++rank) {
      const Action* action = next(rank);
      if (!action) continue;
      if (rank_of_stage[action->stage] != rank) return absl::StrCat(to_string(*action), " is on the wrong rank");
      if (is_receive(*action)) continue;  // the sender moves both
      for (const Action& needed : needs(*action, rank_of_stage, links)) {
        if (!done.contains(needed)) return absl::StrCat(to_string(*action), " runs before ", to_string(needed));
      }
      if (is_send(*action)) {
        const int peer = rank_of_stage[action->peer];
        const Action* receive = next(peer);
        if (!receive || !is_receive(*receive) || rank_of_stage[receive->peer] != rank) continue;
        const Action::Kind kind = action->kind == kSendValues ? kReceiveValues : kReceiveGradients;
        if (*receive != Action{kind, action->peer, action->microbatch, action->stage}) {
          return absl::StrCat(to_string(*action), " lands in ", to_string(*receive));
        }
        done.insert(*receive);
        ++positions[peer];
      }
      if (!done.insert(*action).second) return absl::StrCat(to_string(*action), " runs twice");
      ++positions[rank];
      moved = true;
    }
  }
  for (int rank = 0; rank < ranks; ++rank) {
    if (next(rank)) return absl::StrCat("deadlock at ", to_string(*next(rank)));
  }
  return "";
}

}  // namespace pipewright
