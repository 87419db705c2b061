// A training batch norm of fp32 images, with the ReLU that follows it. It works, and answers, channels-last.
#pragma once

#include "kernels/cpu/rows.h"
#include "kernels/norm.h"

namespace pipewright::kernels {

class BatchNorm {
 public:
  // Takes the statistics of `x`, which is [batch, channels, height, width].
  BatchNorm(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias, double epsilon, bool relu);

  const at::Tensor& mean() const { return mean_; }
  at::Tensor unbiased_variance() const;

  at::Tensor forward() const;
  // Keeps no output: it works out again where the ReLU was shut.
  NormGradients backward(const at::Tensor& dy) const;

 private:
  cpu::Channels channels() const;

  at::Tensor x_;
  int64_t width_;
  int64_t rows_;
  bool relu_;
  // By channel.
  at::Tensor shift_;
  at::Tensor mean_;
  at::Tensor variance_;
  at::Tensor inverse_deviation_;
  at::Tensor scale_;
};

}  // namespace pipewright::kernels
