// Passes over a recorded graph. They match operators, never a particular model.
#pragma once

#include <vector>

#include "tracer/graph.h"

namespace pipewright {

// Turns matmul(x, weight.t()), the usual way to write a tied head, into linear(x, weight).
void fold_transposed_weights(Graph& graph);

// The indices of the nodes that the loss, an output, a buffer or a check depends on, in order.
std::vector<int> live_nodes(const Graph& graph);

// For each value, whether the loss's gradient reaches it.
std::vector<bool> reached_by_gradient(const Graph& graph);

}  // namespace pipewright
