// These functions run the row kernels on tensors. The tensors are on one device, of any strides, and each in fp32, bf16
// or fp16; the arithmetic is in fp32. A gradient has the dtype of its tensor. Nothing here waits for the device.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "kernels/cpu/settings.h"

namespace pipewright::kernels::gpu {

inline bool takes(at::ScalarType dtype) { return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf; }

// Computes activation(x + bias) * gate. The bias, which has an element for each column, and the gate may be undefined.
struct BiasActivation {
  Activation kind;
  at::Tensor x, bias, gate;

  at::Tensor forward(at::ScalarType dtype) const;
  // Returns the gradients of x, the bias and the gate.
  std::array<at::Tensor, 3> backward(const at::Tensor& dy) const;
};

// Returns dropout(x) + residual. The residual may be undefined. Given a gradient and no residual, the function is its
// own backward.
at::Tensor drop(const Dropout& dropout, const at::Tensor& x, const at::Tensor& residual, at::ScalarType dtype);

// Computes norm(dropout(x) + residual) over the last axis.
class ResidualNorm {
 public:
  ResidualNorm(Dropout dropout, Norm norm, const at::Tensor& weight)
      : dropout_(dropout), norm_(norm), weight_(weight.contiguous()) {}

  // The bias may be undefined.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& bias, at::ScalarType dtype);
  // Returns the gradients of x, the residual, the weight and the bias.
  std::array<at::Tensor, 4> backward(const at::Tensor& dy) const;

 private:
  Dropout dropout_;
  Norm norm_;
  at::Tensor weight_;
  at::Tensor normed_;
  at::Tensor inverses_;
  at::ScalarType x_dtype_{};
  at::ScalarType residual_dtype_{};
};

// Fills `losses`, and turns `logits` into their gradient. All tensors are contiguous.
void cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t ignored_label, const at::Tensor& losses);

// Multiplies a dense tensor by `factor`, and returns the sum of its squares as a double.
at::Tensor scale_and_square(const at::Tensor& gradient, double factor);

}  // namespace pipewright::kernels::gpu
