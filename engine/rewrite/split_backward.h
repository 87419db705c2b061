// Operators on a weight whose backward comes in two halves. The input's gradient is returned at once. The weight's is
// handed over as work, to be added straight into its bucket, so it never exists as a tensor of its own.
#pragma once

#include <functional>
#include <optional>

#include "tracer/graph.h"

namespace pipewright {

// Adds one microbatch's gradient to `sum`. If that is `empty`, its contents are to be ignored.
using AddGradient = std::function<void(const at::Tensor& sum, bool empty)>;

struct SplitBackward {
  // The input that is the weight. It is a parameter, and is passed without its history.
  int weight;
  // Runs the forward. The backward calls `hand_over` at most once.
  at::Tensor (*run)(const Node& node, Tensors inputs, std::function<void(AddGradient)> hand_over);
};

// Nothing for a node that is no such operator, or whose dtype, mode or settings are not covered.
std::optional<SplitBackward> split_backward_of(const Graph& graph, const Node& node);

}  // namespace pipewright
