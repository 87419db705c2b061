// This pass gives each batch norm that spans the replicas a kernel which adds up its statistics over them, in the
// forward and in the backward.
#pragma once

#include "ir/graph.h"

namespace pipewright {

void synchronize_norms(Graph& graph);

}  // namespace pipewright
