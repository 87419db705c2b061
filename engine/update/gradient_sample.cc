#include "engine/update/gradient_sample.h"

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

at::Tensor GradientSample::magnitudes() const { return at::cat(views_).cpu().abs().to(at::kDouble); }

bool GradientSample::has_shrunk() const {
  if (views_.empty()) return false;
  const at::Tensor now = magnitudes();
  const double factor = (now.sum() / before_.sum()).item<double>();
  return factor > 0 && factor < 1 && at::allclose(now, before_ * factor, /*rtol=*/1e-2);
}

}  // namespace pipewright
