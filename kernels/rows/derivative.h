// The backward of a row program is another row program. It computes again whatever it needs of the forward, so only
// inputs and outputs are ever kept, and of those the smallest set that will do. For a residual sum and its norm, that
// is the sum alone.
#pragma once

#include "kernels/rows/program.h"

namespace pipewright::kernels::rows {

struct Derivative {
  static constexpr int kNoGradient = -1;

  // Its inputs are the forward's inputs, the forward's outputs, and a gradient for each of those. It reads only some.
  Program program;
  // For each of the forward's inputs, this numbers its gradient among the outputs' gradients, followed by the outputs
  // of `program`. So a gradient that is only handed on is not copied. That of a repeated input has all the rows.
  std::vector<int> gradients;
};

// `wanted` marks the inputs that need a gradient, and `given` the outputs that have one. The time is exponential in the
// number of outputs.
Derivative derive(const Program& forward, const std::vector<bool>& wanted, const std::vector<bool>& given);

}  // namespace pipewright::kernels::rows
