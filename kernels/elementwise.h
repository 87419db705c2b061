// These kernels compute activations and dropout, each in one pass over memory. Tensors are fp32, of one shape and any
// strides.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "kernels/cpu/settings.h"

namespace pipewright::kernels {

// Returns activation(x) * gate. The gate may be undefined. With kSilu and a gate, that is SwiGLU.
at::Tensor activate(Activation kind, const at::Tensor& x, const at::Tensor& gate);
// Returns the gradients of x and the gate.
std::pair<at::Tensor, at::Tensor> activate_backward(Activation kind, const at::Tensor& x, const at::Tensor& gate,
                                                    const at::Tensor& dy);

// Returns dropout(x) + residual. The residual may be undefined. Given a gradient and no residual, the function is its
// own backward.
at::Tensor drop(const Dropout& dropout, const at::Tensor& x, const at::Tensor& residual = {});

}  // namespace pipewright::kernels
