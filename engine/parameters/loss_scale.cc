#include "engine/parameters/loss_scale.h"

#include <ATen/ATen.h>

namespace pipewright {

bool LossScale::review(double squares, Group& world) {
  constexpr int64_t kStepsToGrow = 2000;
  // A power of two loses no digits. Below this one, the scale is not what is wrong.
  constexpr double kLeast = 0x1p-14;
  constexpr double kMost = 0x1p40;

  const at::Tensor total = at::full({1}, squares, at::kDouble);
  world.all_reduce(total)();
  const bool finite = total.isfinite().item<bool>();
  if (!finite || ++steps == kStepsToGrow) *this = {std::clamp(finite ? scale * 2 : scale / 2, kLeast, kMost)};
  return finite;
}

}  // namespace pipewright
