// This kernel computes cross_entropy(f(x w + bias), labels) of each row, in fp32, bf16 or fp16.
//
// Unfused, the logits exist four times over: as themselves, as log-probabilities, and as the gradient of each. Here one
// buffer holds them and then their gradient. If even that would pass `most_bytes`, the rows go through it in chunks, at
// the price of computing the logits again for the weight's gradient.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/functional/function_ref.h>

#include "kernels/row_function.h"

namespace pipewright::kernels {

class LinearCrossEntropy {
 public:
  // `x` is [rows, width] and `w` is [width, classes]. The bias may be undefined. The adjustment f, such as a soft
  // cap, may be null.
  LinearCrossEntropy(at::Tensor x, at::Tensor w, at::Tensor bias, const at::Tensor& labels, int64_t ignored_label,
                     const RowFunction* adjustment = nullptr, int64_t most_bytes = int64_t{128} << 20);

  // Returns the losses, with 0 for an ignored row. For a label that is no class it throws, or on a GPU gives NaN.
  at::Tensor forward(bool x_needs_gradient);

  // `dy` is the gradient of the losses. The last two add to `sum`, or overwrite it if it is `empty`.
  at::Tensor x_gradient(const at::Tensor& dy);
  void add_w_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy);
  void add_bias_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy);

 private:
  // Records the losses of the rows from `first` on, and turns their logits into their gradient times `gain_`.
  void take_losses(int64_t first, const at::Tensor& logits);
  at::Tensor gradient_of_logits(int64_t first);
  // Calls `visit` with each chunk's first row, and the gradient of its logits if every loss has the gradient `gain_`.
  void for_each_chunk(absl::FunctionRef<void(int64_t first, const at::Tensor& dlogits)> visit);

  at::Tensor x_;
  at::Tensor w_;
  at::Tensor bias_;
  at::Tensor labels_;
  int64_t ignored_label_;
  const RowFunction* adjustment_;
  int64_t chunk_rows_;
  // The logits' gradient is stored before the loss scale is known. In fp16, small probabilities would vanish without
  // this.
  float gain_ = x_.scalar_type() == at::kHalf ? 1024 : 1;

  at::Tensor losses_;
  at::Tensor dlogits_;  // The gradient of the logits is kept only if there is a single chunk.
  at::Tensor dx_;
};

}  // namespace pipewright::kernels
