// Which parts of a graph a step needs.
#pragma once

#include <absl/functional/function_ref.h>

#include <vector>

#include "tracer/graph.h"

namespace pipewright {

// The indices of the nodes that the loss, an output, a buffer or a check depends on, in order. `visit` sees each
// from the last to the first, and may change what it needs.
std::vector<int> live_nodes(const Graph& graph, absl::FunctionRef<void(int)> visit = [](int) {});

// For each value, whether the loss's gradient reaches it.
std::vector<bool> reached_by_gradient(const Graph& graph);

}  // namespace pipewright
