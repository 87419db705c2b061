// These functions compare the gradients of two runs of one step; see DistributedModel::verify.
#pragma once

#include <vector>

#include "engine/parameters/parameter_store.h"
#include "pipewright/verification.h"

namespace pipewright {

// Gives the parameters these gradients, or none if the list is empty, and returns those that they had.
std::vector<at::Tensor> exchange_gradients(const ModelTensors& model, std::vector<at::Tensor> gradients);

// Fills in the worst parameter and its error. The call is collective.
void compare_gradients(const ParameterStore& store, std::span<const at::Tensor> found,
                       std::span<const at::Tensor> expected, Verification& verification);

}  // namespace pipewright
