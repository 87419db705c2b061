#include "engine/update/loss_scale.h"

#include <ATen/ATen.h>

namespace pipewright {

bool LossScale::review(const ModelTensors& model, Group& world) {
  constexpr int64_t kStepsToGrow = 2000;
  // A power of two loses no digits. Below this one, the scale is not what is wrong.
  constexpr double kLeast = 0x1p-14;
  constexpr double kMost = 0x1p40;

  // A sum is finite only if all its terms are.
  const at::Tensor total = at::zeros({1}, at::kDouble);
  for (const ModelTensors::Entry& parameter : model.parameters()) {
    const at::Tensor& gradient = parameter.tensor.grad();
    if (gradient.defined()) total.add_(gradient.sum(at::promote_types(gradient.scalar_type(), at::kFloat)).abs());
  }
  world.sum(total)();
  const bool finite = total.isfinite().item<bool>();
  if (!finite || ++steps == kStepsToGrow) *this = {std::clamp(finite ? scale * 2 : scale / 2, kLeast, kMost)};
  return finite;
}

}  // namespace pipewright
