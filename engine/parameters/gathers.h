// These functions gather tensors that are spread over ranks. All are collective, and follow an agreement.
#pragma once

#include "engine/parameters/parameter_store.h"
#include "pipewright/step.h"

namespace pipewright {

NamedTensors gather_state(ParameterStore& store);
NamedTensors gather_gradients(const ParameterStore& store);

// Returns the CPU tensors of all replicas under each name, in the order of the replicas.
using NamedParts = std::map<std::string, std::vector<at::Tensor>>;
NamedParts gather_outputs(Group& replicas, const NamedParts& own);

// Makes its own agreement, which covers dtypes and shapes.
at::Tensor gather_replicas(const Mesh& mesh, const at::Tensor& rows);

}  // namespace pipewright
