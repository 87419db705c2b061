#include "engine/update/clipping.h"

#include <ATen/ATen.h>

#include <cmath>

namespace pipewright {
namespace {

// A norm in fp32 loses digits over tens of millions of elements, so it is taken by blocks and summed in double.
double squared_norm(const at::Tensor& gradient) {
  constexpr int64_t kBlock = 4096;
  const at::Tensor flat = (gradient.element_size() < 4 ? gradient.to(at::kFloat) : gradient).reshape({-1});
  const int64_t whole = flat.numel() / kBlock * kBlock;
  double sum = std::pow(flat.slice(0, whole).norm().item<double>(), 2);
  if (whole > 0)
    sum += flat.slice(0, 0, whole).view({-1, kBlock}).norm(2, {1}).to(at::kDouble).square().sum().item<double>();
  return sum;
}

}  // namespace

double clip_gradients(const ModelTensors& model, const Placement& placement, Group& pipeline, double max_norm) {
  std::vector<at::Tensor> gradients;
  double squares = 0;
  for (int parameter = 0; parameter < std::ssize(model.parameters()); ++parameter) {
    const at::Tensor& gradient = model.parameters()[parameter].tensor.grad();
    if (!gradient.defined()) continue;
    gradients.push_back(gradient);
    if (placement.holders(parameter).front() == pipeline.rank()) squares += squared_norm(gradient);
  }
  const at::Tensor total = at::full({1}, squares, at::kDouble);
  pipeline.sum(total)();
  const double norm = std::sqrt(total.item<double>());

  const double factor = max_norm / (norm + 1e-6);
  if (factor < 1) {
    for (const at::Tensor& gradient : gradients) gradient.mul_(factor);
  }
  return norm;
}

}  // namespace pipewright
