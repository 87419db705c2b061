// Bringing together what is spread over ranks. All are collective, and follow an agreement.
#pragma once

#include "engine/model_core.h"
#include "pipewright/step.h"

namespace pipewright {

NamedTensors gather_state(ModelCore& core);
NamedTensors gather_gradients(const ModelCore& core);
// Makes its own agreement, which covers dtypes and shapes.
at::Tensor gather_replicas(const ModelCore& core, const at::Tensor& rows);

}  // namespace pipewright
