#pragma once

#include <torch/optim/optimizer.h>

#include <vector>

#include "tensors/model_tensors.h"

namespace pipewright {

// Does what optimizer.step() does, and leaves the same state. Stock Adam and AdamW go through LibTorch's fused kernels,
// which make one pass over memory where step() makes a dozen.
void step_optimizer(torch::optim::Optimizer& optimizer);

// Returns a digest that is equal for optimizers of one type with the same learning rates. They may hold different
// parameters, since each rank may have made its own from local_parameters().
uint64_t digest_of(const torch::optim::Optimizer& optimizer);

// Returns the options that the optimizer steps each of the model's parameters with, or null for one that it lacks.
std::vector<const torch::optim::OptimizerOptions*> options_by_parameter(const ModelTensors& model,
                                                                        const torch::optim::Optimizer& optimizer);

// Returns the index of the group that has these options.
int group_of(const torch::optim::Optimizer& optimizer, const torch::optim::OptimizerOptions* options);

// Throws an Error for an optimizer that cannot work on a part of the model.
void check_optimizer(const torch::optim::Optimizer& optimizer);

}  // namespace pipewright
