// This kernel computes cross_entropy(f(x w + bias), labels) of each row, in fp32, bf16 or fp16.
//
// Unfused, the logits exist four times over: as themselves, as log-probabilities, and as the gradient of each. Here one
// buffer holds them and then their gradient. If even that would pass `most_bytes`, the rows go through it in chunks, at
// the price of computing the logits again for the weight's gradient.
#pragma once

#include <ATen/core/Tensor.h>
#include <absl/functional/function_ref.h>

#include <map>

#include "kernels/row_function.h"

namespace pipewright::kernels {

class LinearCrossEntropy {
 public:
  static constexpr int64_t kMostBytes = int64_t{128} << 20;

  // Several ranks may each have the columns of `w` for some of the classes. All then get the whole losses, and one term
  // each of the gradient of `x`.
  struct Classes {
    int64_t first;  // This is the rank's first class.
    int64_t all;
    int64_t most;  // No rank has more.
    // It stacks the ranks' tensors. Only the forward calls it.
    std::function<at::Tensor(const at::Tensor&)> gather;
  };

  // `x` is [rows, width] and `w` is [width, classes]. The bias may be undefined. The adjustment f, such as a soft
  // cap, may be null.
  LinearCrossEntropy(at::Tensor x, at::Tensor w, at::Tensor bias, const at::Tensor& labels, int64_t ignored_label,
                     const RowFunction* adjustment = nullptr, int64_t most_bytes = kMostBytes,
                     std::optional<Classes> classes = std::nullopt);

  // Returns the losses, with 0 for an ignored row. For a label that is no class it throws, or on a GPU gives NaN.
  at::Tensor forward(bool x_needs_gradient);

  // `dy` is the gradient of the losses. The last two add to `sum`, or overwrite it if it is `empty`.
  at::Tensor x_gradient(const at::Tensor& dy);
  void add_w_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy);
  void add_bias_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy);

 private:
  // Records the losses of the rows from `first` on, and turns their logits into their gradient times `gain_`.
  void take_losses(int64_t first, const at::Tensor& logits);
  void take_shared_losses(int64_t first, const at::Tensor& logits, const Classes& classes);
  at::Tensor gradient_of_logits(int64_t first);
  // Calls `visit` with each chunk's first row, and the gradient of its logits if every loss has the gradient `gain_`.
  void for_each_chunk(absl::FunctionRef<void(int64_t first, const at::Tensor& dlogits)> visit);

  at::Tensor x_;
  at::Tensor w_;
  at::Tensor bias_;
  at::Tensor labels_;
  int64_t ignored_label_;
  const RowFunction* adjustment_;
  std::optional<Classes> classes_;
  int64_t chunk_rows_;
  // The logits' gradient is stored before the loss scale is known. In fp16, small probabilities would vanish without
  // this.
  float gain_ = x_.scalar_type() == at::kHalf ? 1024 : 1;

  at::Tensor losses_;
  std::map<int64_t, at::Tensor> log_sums_;  // For each chunk, these are over the classes of all ranks.
  at::Tensor dlogits_;                      // The gradient of the logits is kept only if there is a single chunk.
  at::Tensor dx_;
};

}  // namespace pipewright::kernels
