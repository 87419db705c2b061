// Shapes of the heavy operators that have no meta kernel in a LibTorch without Python. With these, a new sequence
// length or image size costs no real work while recording.
#pragma once

#include <ATen/core/stack.h>

#include "tracer/operator_info.h"

namespace pipewright {

// Replaces the arguments in `stack`, which are meta tensors, by the results. Returns false if there is no rule, and
// throws if the arguments are not what the rule expects; the real kernel then has the last word.
bool apply_shape_rule(const OperatorInfo& op, torch::jit::Stack& stack);

}  // namespace pipewright
