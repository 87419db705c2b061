#pragma once

#include <optional>
#include <string>

#include "ir/graph.h"

namespace pipewright {

// Returns the first way in which the graph breaks the rules of graph.h, or nothing if it keeps them. The time that this
// takes is linear in the size of the graph.
std::optional<std::string> find_defect(const Graph& graph);

}  // namespace pipewright
