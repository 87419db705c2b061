// These functions read the spans of a measured step.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "proto/run.pb.h"
#include "scheduler/schedule.h"

namespace pipewright {

// Returns nothing for a span that is neither a forward nor a backward.
std::optional<Action> action_of(const proto::Run::Span& span);
// Returns a name such as "backward_input".
std::string kind_name(const proto::Run::Span& span);
std::vector<const proto::Run::Rank*> ranks_in_order(const proto::Run& run);

}  // namespace pipewright
