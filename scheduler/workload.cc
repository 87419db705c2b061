#include "scheduler/workload.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <utility>

namespace pipewright {

Workload::Workload(int ranks, std::vector<Stage> stages, std::vector<Transfer> transfers, int microbatches)
    : microbatches_(microbatches),
      stages_(std::move(stages)),
      transfers_(std::move(transfers)),
      stages_of_(ranks),
      producers_(2 * stages_.size()),
      consumers_(2 * stages_.size()) {
  using enum Direction;
  ABSL_CHECK_GE(microbatches, 0);
  for (int stage = 0; stage < this->stages(); ++stage) stages_of_.at(rank_of(stage)).push_back(stage);
  std::ranges::sort(transfers_, {}, [](const Transfer& t) { return std::pair(t.link.to - t.link.from, t.link.from); });
  for (const auto& [link, values, gradients] : transfers_) {
    const auto [from, to] = link;
    ABSL_CHECK(0 <= from && from < to && to < this->stages()) << "a link from stage " << from << " to " << to;
    consumers_[lane(from, kForward)].push_back({values, to});
    producers_[lane(to, kForward)].push_back({values, from});
    consumers_[lane(to, kBackward)].push_back({gradients, from});
    producers_[lane(from, kBackward)].push_back({gradients, to});
  }
}

double Workload::change_in_live(const Action& action) const {
  const double share = stages_[action.stage].bytes.weight_share();
  if (action.kind == Action::Kind::kBackwardInput) return share - 1;
  if (action.kind == Action::Kind::kBackwardWeights) return -share;
  return action.kind == Action::Kind::kForward ? 1 : -1;
}

double Workload::seconds(const Action& action) const {
  const Stage& stage = stages_[action.stage];
  switch (action.kind) {
    case Action::Kind::kForward:
      return stage.forward;
    case Action::Kind::kBackwardInput:
      return stage.backward_input;
    case Action::Kind::kBackwardWeights:
      return stage.backward_weight;
    default:
      return stage.backward_input + stage.backward_weight;
  }
}

}  // namespace pipewright
