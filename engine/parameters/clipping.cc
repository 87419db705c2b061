#include "engine/parameters/clipping.h"

#include <ATen/ATen.h>

#include <cmath>

#include "engine/parameters/scale_and_square.h"

namespace pipewright {

double clip_gradients(const ModelTensors& model, const Placement& placement, Group& pipeline, const RankDevice& device,
                      double max_norm) {
  std::vector<at::Tensor> gradients;
  const at::Tensor total = at::zeros({1}, at::device(device.get()).dtype(at::kDouble));
  for (int parameter = 0; parameter < std::ssize(model.parameters()); ++parameter) {
    const at::Tensor& gradient = model.parameters()[parameter].tensor.grad();
    if (!gradient.defined()) continue;
    gradients.push_back(gradient);
    if (placement.holders(parameter).front() == pipeline.rank()) total.add_(scale_and_square(device, gradient, 1));
  }
  pipeline.all_reduce(total)();
  const double norm = std::sqrt(total.item<double>());

  const double factor = max_norm / (norm + 1e-6);
  if (factor < 1) {
    for (const at::Tensor& gradient : gradients) gradient.mul_(factor);
  }
  return norm;
}

}  // namespace pipewright
