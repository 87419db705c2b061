// This kernel computes scaled_dot_product_attention in fp32, and stays fused under dropout and masks.
//
// The weights exist for 32 queries of one head at a time, and the backward computes them again, so nothing is kept but
// the inputs. Results have the memory of [batch, length, heads, width], where merging the heads is a view. A block of
// queries takes only the range of keys that its mask shows, so causal, padded, packed and sliding masks all save work.
#pragma once

#include <ATen/core/Tensor.h>

#include <array>

#include "kernels/cpu/dropout.h"

namespace pipewright::kernels {

struct Attention {
  // Each tensor is [batch, heads, length, width]. Keys and values may have fewer heads, each for a run of query heads.
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  // The mask is undefined, boolean, or added to the scores. It broadcasts to [batch, heads, queries, keys].
  at::Tensor mask;
  bool causal = false;
  double scale = 1;
  Dropout dropout;
  // If this is defined, it numbers the queries that matter, over all examples and heads. The others may get zeros.
  at::Tensor live_queries;
  // If these are only some of the heads, dropout draws the masks that they would have among all.
  int64_t first_head = 0;
  int64_t other_heads = 0;

  // A query that may see no key gets zeros.
  at::Tensor forward() const;
  // Returns the gradients of query, key and value.
  std::array<at::Tensor, 3> backward(const at::Tensor& dy) const;
};

}  // namespace pipewright::kernels
