#include "kernels/gpu_attention.h"

#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>
#include <torch/csrc/autograd/autograd.h>

namespace pipewright::kernels {

GpuAttention::GpuAttention(std::array<at::Tensor, 3> query_key_value, const at::Tensor& mask, bool causal,
                           std::optional<double> scale, bool needs_gradients) {
  const at::AutoGradMode tracked(needs_gradients);
  auto& [query, key, value] = query_key_value;
  for (at::Tensor& input : query_key_value) {
    input = input.to(query.scalar_type()).tensor_data().requires_grad_(needs_gradients);
    inputs_.push_back(input);
  }
  const std::optional<at::Tensor> given = mask.defined() ? std::optional(mask) : std::nullopt;
  const int64_t group = query.size(1) / key.size(1);
  const bool takes_groups = group > 1 && at::_fused_sdp_choice(query, key, value, given, 0, causal, scale, true) !=
                                             static_cast<int64_t>(at::SDPBackend::math);
  if (group > 1 && !takes_groups) {
    for (at::Tensor* grouped : {&key, &value})
      *grouped = grouped->unsqueeze(2).expand({-1, -1, group, -1, -1}).flatten(1, 2);
  }
  output_ = at::scaled_dot_product_attention(query, key, value, given, 0, causal, scale, takes_groups);
}

std::vector<at::Tensor> GpuAttention::backward(const at::Tensor& dy) const {
  return torch::autograd::grad({output_}, inputs_, {dy});
}

}  // namespace pipewright::kernels
