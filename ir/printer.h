#pragma once

#include <string>

#include "ir/graph.h"
#include "tensors/model_tensors.h"

namespace pipewright {

// Returns the graph as text, with one line for each node and for each source that is used. The text is for people, and
// nothing reads it back. docs/architecture.md explains it.
std::string to_string(const Graph& graph, const ModelTensors& model);

}  // namespace pipewright
