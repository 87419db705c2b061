// This pass lets a step use each weight's 16-bit copy, which is made once an update, in place of a cast of the weight.
#pragma once

#include "ir/graph.h"

namespace pipewright {

// If a use of a parameter leads through views to nothing but casts to one 16-bit dtype, the use and the views get that
// dtype, and the casts go. The graph must have no dead nodes.
void fold_parameter_casts(Graph& graph);

}  // namespace pipewright
