// This kernel computes a training batch norm of fp32 images, with the ReLU that follows it. It computes in the
// channels-last layout, and its results have that layout.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/rows.h"
namespace pipewright::kernels {

struct NormGradients {
  at::Tensor x;
  at::Tensor weight;
  at::Tensor bias;
};

class BatchNorm {
 public:
  // Takes the statistics of `x`, which is [batch, channels, height, width].
  BatchNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, double epsilon, bool relu);

  const at::Tensor& mean() const { return mean_; }
  at::Tensor unbiased_variance() const;

  at::Tensor forward() const;
  // The backward needs no saved output, because it recomputes where the ReLU gave zero.
  NormGradients backward(const at::Tensor& dy) const;

 private:
  cpu::Channels channels() const;

  at::Tensor x_;
  int64_t width_;
  int64_t rows_;
  bool relu_;
  // These tensors are indexed by channel.
  at::Tensor shift_;
  at::Tensor mean_;
  at::Tensor variance_;
  at::Tensor inverse_deviation_;
  at::Tensor scale_;
};

}  // namespace pipewright::kernels
