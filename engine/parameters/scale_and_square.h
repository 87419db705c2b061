#pragma once

#include "engine/device/rank_device.h"

namespace pipewright {

// Multiplies a gradient by `factor`, and returns the sum of its squares: a double on its device. On a GPU that is one
// pass over memory, with no wait.
at::Tensor scale_and_square(const RankDevice& device, const at::Tensor& gradient, double factor);

}  // namespace pipewright
