// These functions gather tensors that are spread over ranks. All are collective, and follow an agreement.
#pragma once

#include "engine/parameters/parameter_store.h"
#include "pipewright/step.h"

namespace pipewright {

NamedTensors gather_state(ParameterStore& store);
NamedTensors gather_gradients(const ParameterStore& store);
// Makes its own agreement, which covers dtypes and shapes.
at::Tensor gather_replicas(const Mesh& mesh, const at::Tensor& rows);

}  // namespace pipewright
