#include "models/attention.h"

#include <ATen/ops/scaled_dot_product_attention.h>

namespace pipewright::models {

at::Tensor attend(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                  const AttentionOptions& options) {
  const int64_t width = query.size(2);
  TORCH_CHECK(options.heads > 0 && width % options.heads == 0, "cannot split a width of ", width, " into ",
              options.heads, " heads. Choose a number of heads that divides the width.");

  // The lambda turns [batch, length, width] into [batch, heads, length, width / heads].
  const auto split_heads = [&](const at::Tensor& x) { return x.unflatten(2, {options.heads, -1}).transpose(1, 2); };
  const at::Tensor queries = split_heads(query);
  const at::Tensor keys = split_heads(key);
  const at::Tensor values = split_heads(value);
  return at::scaled_dot_product_attention(queries, keys, values, options.mask, options.dropout, options.causal)
      .transpose(1, 2)
      .flatten(2);
}

}  // namespace pipewright::models
