// This kernel computes layer norm and RMS norm, in fp32, over as many trailing axes as the weight has.
#pragma once

#include <ATen/core/Tensor.h>

#include "kernels/cpu/settings.h"

namespace pipewright::kernels {

struct NormGradients {
  at::Tensor x;
  at::Tensor weight;
  at::Tensor bias;
};

class RowNorm {
 public:
  RowNorm(Norm norm, const at::Tensor& x, const at::Tensor& weight);

  // The bias may be undefined.
  at::Tensor forward(const at::Tensor& bias);
  NormGradients backward(const at::Tensor& dy) const;

 private:
  Norm norm_;
  at::Tensor x_;
  at::Tensor weight_;
  at::Tensor moments_;  // The shape is [rows, 2].
};

}  // namespace pipewright::kernels
