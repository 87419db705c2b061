// On a GPU, attention is LibTorch's. Its fastest kernels take no mask, and only those take grouped keys as they are.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>
#include <optional>

namespace pipewright::kernels {

class GpuAttention {
 public:
  // The tensors are [batch, heads, length, width]. Keys and values may have fewer heads, and another dtype than the
  // queries. The mask may be undefined.
  GpuAttention(std::array<at::Tensor, 3> query_key_value, const at::Tensor& mask, bool causal,
               std::optional<double> scale, bool needs_gradients);

  at::Tensor output() const { return output_.tensor_data(); }
  // Returns the gradients of query, key and value.
  std::vector<at::Tensor> backward(const at::Tensor& dy) const;

 private:
  std::vector<at::Tensor> inputs_;
  at::Tensor output_;
};

}  // namespace pipewright::kernels
