#include "engine/parameters/gradient_sample.h"

#include <ATen/ATen.h>

namespace pipewright {

GradientSample::GradientSample(const ModelTensors& model) {
  constexpr size_t kTensors = 4;
  constexpr int64_t kElements = 64;
  for (const ModelTensors::Entry& parameter : model.parameters()) {
    const at::Tensor& gradient = parameter.tensor.grad();
    if (!gradient.defined() || !gradient.is_contiguous()) continue;
    views_.push_back(gradient.view(-1).slice(0, 0, kElements));
    if (views_.size() == kTensors) break;
  }
  if (!views_.empty()) before_ = magnitudes();
}

at::Tensor GradientSample::magnitudes() const { return at::cat(views_).abs().to(at::kFloat); }

at::Tensor GradientSample::has_shrunk() const {
  if (views_.empty()) return at::scalar_tensor(false, at::kBool);
  const at::Tensor now = magnitudes();
  const at::Tensor factor = now.sum() / before_.sum();
  return (factor > 0) & (factor < 1) & ((now - before_ * factor).abs() <= now * 0.01).all();
}

}  // namespace pipewright
