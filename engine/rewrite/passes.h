// Passes over a recorded graph. They match operators, never a particular model.
#pragma once

#include <vector>

#include "tracer/graph.h"

namespace pipewright {

// Turns matmul(x, weight.t()), the usual way to write a tied head, into linear(x, weight). So too addmm(bias, x,
// weight.t()), which is what nn::Linear makes of an input with two axes.
void fold_transposed_weights(Graph& graph);

// Whether the node is addmm(bias, x, w) with a bias for each column and no factors.
bool is_product_with_bias(const Graph& graph, const Node& node);

// The indices of the nodes that the loss, an output, a buffer or a check depends on, in order.
std::vector<int> live_nodes(const Graph& graph);

// For each value, whether the loss's gradient reaches it.
std::vector<bool> reached_by_gradient(const Graph& graph);

}  // namespace pipewright
