// Runs one node on made-up inputs, as a stage would, to see what it costs.
#pragma once

#include "engine/execution/microbatch.h"
#include "tracer/costs.h"

namespace pipewright {

// Memory is always measured: which tensors autograd saves is known to nobody else. Times are the median of a few runs
// if `timed`, and otherwise computed. All is computed for an operator that fails on made-up inputs, and for a custom
// one unless it is `timed`, since it may have effects of its own.
Cost try_node(const Microbatch& microbatch, const Node& node, bool timed);

}  // namespace pipewright
