// This function runs an operator on meta tensors, which have shapes and no contents.
#pragma once

#include <ATen/core/stack.h>

#include <optional>

#include "ir/operator_info.h"

namespace pipewright {

// Replaces the arguments in `stack` by the results, by the operator's shape rule or else its meta kernel. LibTorch's
// autocast passes meta tensors by, so its casts are made here, from each operator's Precision. Throws if the call is
// wrong, or if only the real kernel can tell.
void run_on_meta(const OperatorInfo& op, std::optional<at::ScalarType> autocast, torch::jit::Stack& stack);

}  // namespace pipewright
