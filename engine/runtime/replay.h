// Replay runs recorded operators for real. LibTorch's autograd follows them as it would any others.
#pragma once

#include "ir/graph.h"
#include "tensors/random.h"

namespace pipewright {

// Returns a tensor for each of the node's outputs. Gradients are tracked if grad mode is on both now and in the node.
// An input that nothing else refers to may be overwritten; any other is left as it is. It runs on the device of its
// inputs, whatever device was recorded. Without `hooks`, a hook's node leaves the gradients as they are.
Tensors replay(const Graph& graph, const Node& node, Tensors inputs, RandomKey random,
               std::span<const GradientHook> hooks);

}  // namespace pipewright
