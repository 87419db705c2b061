// Each rank steps the optimizer on its own parameters. That is one process's update only if the optimizer treats each
// parameter on its own, and not if it takes a norm or a step size over all of them.
#pragma once

#include <torch/optim/optimizer.h>

namespace pipewright {

// Steps the optimizer as step_optimizer does, and returns whether it may have used one parameter to update another. A
// foreign optimizer answers for itself. Any other that is not LibTorch's own is watched: it counts if one operator
// takes tensors that come from two parameters, or if a number that comes from one leaves the tensors.
bool step_and_see_reach(torch::optim::Optimizer& optimizer);

}  // namespace pipewright
