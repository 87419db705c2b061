#pragma once

#include <absl/functional/function_ref.h>

#include "ir/graph.h"

namespace pipewright {

// Returns the number of terms in a loss that counts labels: those that are not ignored, and in a mean each with the
// weight of its class. `contents` gives an input of the node.
double count_labels(const Graph& graph, const Node& node, absl::FunctionRef<at::Tensor(int input)> contents);

bool is_mean_over_labels(const Node& node);

}  // namespace pipewright
