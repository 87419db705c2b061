// Runs nodes one at a time on made-up inputs, as a stage would, to see what they cost.
#pragma once

#include "engine/execution/microbatch.h"
#include "tracer/costs.h"

namespace pipewright {

// Memory is always measured: which tensors autograd saves is known to nobody else. Times are the mean of several runs
// if `timed`, and otherwise computed. All is computed for an operator that fails on made-up inputs, and for a custom
// one unless it is `timed`, since it may have effects of its own.
std::vector<Cost> try_nodes(const Microbatch& microbatch, std::span<const Node* const> nodes, bool timed,
                            at::Device device);

}  // namespace pipewright
