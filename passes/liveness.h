// These passes find the parts of a graph that a step needs, going forwards and going backwards.
#pragma once

#include <absl/functional/function_ref.h>

#include "ir/graph.h"

namespace pipewright {

// Visits the index of each node that the loss, an output, a buffer or a check depends on, from the last to the first.
// `visit` may replace the node, and the walk then follows the inputs of the new one.
void for_each_live_node(const Graph& graph, absl::FunctionRef<void(int)> visit);

// Removes the nodes that are not live.
void eliminate_dead_code(Graph& graph);

// Sets Value::has_gradient on the values that the loss's gradient reaches.
void mark_gradients(Graph& graph);

}  // namespace pipewright
