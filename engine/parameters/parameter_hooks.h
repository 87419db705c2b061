// The backward never passes through a parameter itself, so autograd calls none of its hooks. These functions do, once
// for each sum of gradients, on every rank that holds the parameter.
#pragma once

#include "engine/parameters/parameter_store.h"

namespace pipewright {

// Changes `gradient`, which is this rank's part of a finished sum, as the hooks of register_hook would. They see the
// whole gradient, so the call is collective for a parameter that is cut and has any.
void call_gradient_hooks(const ParameterStore& store, int parameter, const at::Tensor& gradient);

// Calls the hooks that wait for the parameter's `grad` to be set.
void call_accumulation_hooks(const ParameterStore& store, int parameter);

}  // namespace pipewright
