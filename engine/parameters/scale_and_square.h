#pragma once

#include "engine/device/rank_device.h"

namespace pipewright {

// Multiplies a gradient by `factor`, and returns some sums of its squares. On a GPU that is one pass over memory, with
// no wait.
at::Tensor scale_and_square(const RankDevice& device, const at::Tensor& gradient, double factor);
// Adds up such sums, to one double on the device.
at::Tensor total_of_squares(const RankDevice& device, const std::vector<at::Tensor>& sums);

}  // namespace pipewright
