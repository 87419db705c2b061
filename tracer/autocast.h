// These functions do what autocast does, by the rules of either device, to tensors of any device or of none.
#pragma once

#include <ATen/core/stack.h>
#include <absl/functional/function_ref.h>

#include <span>

#include "ir/operator_info.h"

namespace pipewright {

using Cast = absl::FunctionRef<at::Tensor(const at::Tensor& tensor, at::ScalarType dtype)>;

// Changes the arguments as the operator's rule says. Returns false if it has no such rule, but may call operators that
// have: it is then still to run under autocast.
bool apply_autocast(const OperatorInfo& op, Autocast autocast, std::span<c10::IValue> arguments, Cast cast);

// These two replace the arguments in `stack` by the results, and return whether autocast may have had any effect. The
// second is for meta tensors, and uses the operator's shape rule if it has one. It throws if only the real kernel can
// tell.
bool call_under(std::optional<Autocast> autocast, const OperatorInfo& op, torch::jit::Stack& stack);
bool call_on_meta_under(std::optional<Autocast> autocast, const OperatorInfo& op, torch::jit::Stack& stack);

}  // namespace pipewright
