// The rules for linear layers and for heads share these.
#pragma once

#include "passes/matcher.h"

namespace pipewright {

// A Linear computes x w + bias, with the matrix w or its transpose.
struct Linear {
  ValueIds inputs;  // The inputs are x, w, and perhaps the bias.
  bool transposed;
  const Node* node;  // This is the matrix product. It is valid only while the rule is being matched.

  at::Tensor oriented(const at::Tensor& matrix) const { return transposed ? matrix.t() : matrix; }
};

// Matches a linear layer however it is spelt. nn::Linear, for one, records t, matmul and add_, and `node` is the last.
std::optional<Linear> linear_at(const Matcher& matcher, const Node& node);

inline at::Tensor as_rows(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }
// A bias that is added in place may be wider than the product.
inline at::Tensor bias_for(const at::Tensor& x, const at::Tensor& bias) {
  return bias.defined() ? bias.to(x.scalar_type()) : bias;
}

// These two take the live rows out of a tensor, and put them back among zeros. Without a list, all rows are live.
at::Tensor gather_rows(const at::Tensor& rows, const at::Tensor& live);
at::Tensor scatter_rows(const at::Tensor& gathered, const at::Tensor& live, int64_t count);

}  // namespace pipewright
