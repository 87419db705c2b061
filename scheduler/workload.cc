#include "scheduler/workload.h"

#include <absl/log/absl_check.h>

#include <set>
#include <utility>

namespace pipewright {

Workload::Workload(int ranks, std::vector<Stage> stages, std::span<const Link> links, int microbatches)
    : ranks_(ranks),
      microbatches_(microbatches),
      stages_(std::move(stages)),
      earlier_(stages_.size()),
      later_(stages_.size()) {
  ABSL_CHECK_GE(microbatches, 0);
  for (const Stage& stage : stages_) ABSL_CHECK(0 <= stage.rank && stage.rank < ranks) << "rank " << stage.rank;
  for (const auto [from, to] : std::set(links.begin(), links.end())) {
    ABSL_CHECK(0 <= from && from < to && to < this->stages()) << "a link from stage " << from << " to " << to;
    earlier_[to].insert(earlier_[to].begin(), from);
    later_[from].push_back(to);
  }
}

double Workload::seconds(const Action& action) const {
  const Stage& stage = stages_[action.stage];
  return action.kind == Action::Kind::kForward ? stage.forward : stage.backward_input + stage.backward_weight;
}

std::span<const int> Workload::producers(const Action& action) const {
  return (action.kind == Action::Kind::kForward ? earlier_ : later_)[action.stage];
}

std::span<const int> Workload::consumers(const Action& action) const {
  return (action.kind == Action::Kind::kForward ? later_ : earlier_)[action.stage];
}

}  // namespace pipewright
