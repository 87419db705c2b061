// The backward of a torch::autograd::Function is free to be no derivative at all. These are the ways in which that
// matters to a loss that is put together from microbatches.
#pragma once

#include <vector>

#include "tracer/recording.h"

namespace pipewright {

struct InputGradient {
  // The gradient is a known tensor, whatever gradients come in. That is how an auxiliary loss is injected.
  bool is_known = false;
  // Twice the incoming gradients give twice this one. That is not so if it is clipped, or has a constant added.
  bool scales = true;
  bool has_constant = false;
};

// Returns one for each differentiable input. An operator that is not pointwise is trusted to be some derivative.
std::vector<InputGradient> input_gradients_of(const Recording& recording, const RecordedFunction& function);

}  // namespace pipewright
