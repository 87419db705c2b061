// A model of the least forgiving transport: no tags, no buffers, and both ends block until they meet.
#pragma once

#include <span>
#include <string>

#include "scheduler/schedule.h"

namespace pipewright {

// Runs the schedule. Returns the first fault, or nothing: a deadlock, a message that lands in another's receive, or an
// action that runs twice or before what it needs is on its rank.
std::string run_on_blocking_transport(const Schedule& schedule, std::span<const int> rank_of_stage,
                                      std::span<const Link> links);

}  // namespace pipewright
