#include "scheduler/schedule.h"

#include <absl/log/absl_log.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

namespace pipewright {

std::vector<Action> pause_for_loss(std::vector<Action> actions) {
  const auto is_forward = [](const Action& action) { return action.direction() == Direction::kForward; };
  actions.insert(std::ranges::stable_partition(actions, is_forward).begin(), Action::loss());
  return actions;
}

// A message is named for the action that it serves: "0F3>2" sends stage 2 the values of "0F3", and "2F3<0" receives
// them there.
std::string to_string(const Action& action) {
  const auto& [kind, stage, microbatch, peer] = action;
  switch (kind) {
    case Action::Kind::kForward:
      return absl::StrCat(stage, "F", microbatch);
    case Action::Kind::kBackward:
      return absl::StrCat(stage, "B", microbatch);
    case Action::Kind::kBackwardInput:
      return absl::StrCat(stage, "I", microbatch);
    case Action::Kind::kBackwardWeights:
      return absl::StrCat(stage, "W", microbatch);
    case Action::Kind::kSendValues:
      return absl::StrCat(stage, "F", microbatch, ">", peer);
    case Action::Kind::kReceiveValues:
      return absl::StrCat(stage, "F", microbatch, "<", peer);
    case Action::Kind::kSendGradients:
      return absl::StrCat(stage, "B", microbatch, ">", peer);
    case Action::Kind::kReceiveGradients:
      return absl::StrCat(stage, "B", microbatch, "<", peer);
    case Action::Kind::kReduce:
      return absl::StrCat("R", action.bucket());
    case Action::Kind::kLoss:
      return "L";
  }
  ABSL_LOG(FATAL) << "an action of kind " << static_cast<int>(kind);
}

}  // namespace pipewright
