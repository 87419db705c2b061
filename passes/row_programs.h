// This pass turns each run of pointwise operators, casts, and reductions, slices and joins along the last axis into one
// kernel, with a derived backward. See kernels/rows/program.h.
#pragma once

#include "passes/pipeline.h"

namespace pipewright {

// The graph's gradients must be marked.
void fuse_row_programs(Graph& graph, const PassOptions& options);

}  // namespace pipewright
