#include "report/spans.h"

#include <absl/strings/ascii.h>

#include <algorithm>

namespace pipewright {

std::optional<Action> action_of(const proto::Run::Span& span) {
  const auto as = [&](Action::Kind kind) { return Action{kind, span.stage(), span.microbatch()}; };
  switch (span.kind()) {
    case proto::Run::Span::FORWARD:
      return as(Action::Kind::kForward);
    case proto::Run::Span::BACKWARD:
      return as(Action::Kind::kBackward);
    case proto::Run::Span::BACKWARD_INPUT:
      return as(Action::Kind::kBackwardInput);
    case proto::Run::Span::BACKWARD_WEIGHTS:
      return as(Action::Kind::kBackwardWeights);
    default:
      return std::nullopt;
  }
}

std::string kind_name(const proto::Run::Span& span) {
  return absl::AsciiStrToLower(proto::Run::Span::Kind_Name(span.kind()));
}

std::vector<const proto::Run::Rank*> ranks_in_order(const proto::Run& run) {
  std::vector<const proto::Run::Rank*> ranks(run.ranks().pointer_begin(), run.ranks().pointer_end());
  std::ranges::sort(ranks, {}, &proto::Run::Rank::rank);
  return ranks;
}

}  // namespace pipewright
