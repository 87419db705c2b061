// What a node costs, computed from its shapes or timed on scratch tensors.
#pragma once

#include <functional>

#include "tracer/graph.h"

namespace pipewright {

struct Cost {
  double forward_seconds = 0;
  double backward_input_seconds = 0;
  double backward_weight_seconds = 0;
};

// From FLOPs and bytes, at the fixed rates of a nominal core. The same on every machine, so plans are reproducible.
Cost computed_cost(const Graph& graph, const Node& node);

// A node's forward as a stage would run it, and the weight gradients that its backward leaves for later.
struct Trial {
  Tensors outputs;
  std::function<void()> backward_weights;
};
using RunTrial = std::function<Trial(Tensors inputs)>;

// The median of a few runs. Falls back to the computed cost for an operator that fails on made-up inputs.
Cost timed_cost(const Graph& graph, std::span<const at::Tensor> known, const Node& node, const RunTrial& run);

// What a node holds from its forward until its backward.
int64_t kept_bytes(const Graph& graph, const Node& node);

}  // namespace pipewright
