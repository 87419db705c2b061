#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <optional>

namespace pipewright::models {

struct AttentionOptions {
  int64_t heads;
  double dropout = 0;
  // If set, a query sees only the keys up to its own position. It cannot be combined with `mask`.
  bool causal = false;
  // The mask is true where a query may see a key. It broadcasts to [batch, heads, queries, keys].
  std::optional<at::Tensor> mask{};
};

// Computes multi-head attention without the projections. `query` and the result are [batch, queries, width]; `key` and
// `value` are [batch, keys, width].
at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const AttentionOptions& options);

}  // namespace pipewright::models
