// This pass puts a kernel in the place of each linear layer.
#pragma once

#include "passes/pipeline.h"

namespace pipewright {

// Unless the options leave out kProjections, neighbouring layers with one input share a kernel, as those of queries,
// keys and values do. The input is then cast and gathered once, and the products sum its gradient in place. The graph's
// gradients must be marked.
void fuse_projections(Graph& graph, const PassOptions& options);

}  // namespace pipewright
