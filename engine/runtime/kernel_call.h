// These functions run a fused kernel, and join its backward to LibTorch's autograd.
#pragma once

#include <functional>

#include "ir/kernel.h"

namespace pipewright {

// This is `replay` for a node with a kernel. The `direct` inputs come without history, and their gradients go to
// `hand_over`, each at most once. The gradients of the others go to autograd. `call` has no inputs yet.
Tensors run_kernel(const Graph& graph, const Node& node, Tensors inputs, Kernel::Call call, InputSet direct,
                   std::function<void(int input, Gradient)> hand_over);

// Does what an AddGradient does, for either kind of gradient.
void add_gradient_to(const at::Tensor& sum, bool empty, const Gradient& gradient);

}  // namespace pipewright
