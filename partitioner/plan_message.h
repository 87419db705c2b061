// This file turns what the search has chosen into a Plan message.
#pragma once

#include "partitioner/search.h"
#include "proto/plan.pb.h"

namespace pipewright {

// Says how much work a step is, and where the rates came from. The plan must have its `replicas`.
void set_work(proto::Plan& plan, const proto::Trace& trace);

// Leaves that, `replicas` and `memory_limit` to the caller.
proto::Plan to_message(const proto::Trace& trace, const Pins& pins, const Chain& chain, const Found& found);

}  // namespace pipewright
