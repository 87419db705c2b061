// Ranks may have registered a module's tensors in any order, as a loop over a Python set does.
#pragma once

#include "engine/transport/agreement.h"
#include "tensors/model_tensors.h"

namespace pipewright {

// Puts `tensors` into rank 0's order, by name. The call is collective. If a rank's module really differs, every rank
// throws an Error that names the tensor.
void agree_on_module(Job& job, Claim claim, ModelTensors& tensors);

// Returns all that decides the contents of the module: its tensors, and for the deferred ones their seeds.
std::vector<at::Tensor> contents_or_seeds(const ModelTensors& tensors);

}  // namespace pipewright
