// Chooses a stage for each operator that uses a parameter. Stage `s` is on partition `s`.
//
// Both functions return a stage by operator, which means nothing for one that uses no parameter. Both throw an Error
// that names the modules if a pin cannot hold, or a stage would use no parameter.
#pragma once

#include <span>
#include <vector>

#include "partitioner/pins.h"
#include "proto/config.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// The cuts of cuts.h under the costs of costs.h: optimal among those that are contiguous in the order of recording.
//
// Pins may disagree with that order and still be legal, as when a branch that was recorded first is pinned last. So
// with pins it also tries the orders that put every operator as early, and as late, as they allow, and takes the best.
std::vector<int> search_stages(const proto::Trace& trace, const proto::Config& resolved, const Pins& pins,
                               std::span<const int> in_flight);

// An operator without a pin goes to `default_partition`, or to its parameter's pin if it is a later use. It goes later
// if its inputs come from later.
std::vector<int> follow_pins(const proto::Trace& trace, const proto::Config& resolved, const Pins& pins);

}  // namespace pipewright
