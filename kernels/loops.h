// These loops spread the kernels' rows over LibTorch's threads.
#pragma once

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <algorithm>

#include "tensors/threads.h"

namespace pipewright::kernels {

// Returns null for an undefined tensor. Any thread may call it, also on an input that is copy-on-write, since kernels
// write only to memory of their own.
inline float* floats(const at::Tensor& tensor, int64_t offset = 0) {
  if (!tensor.defined()) return nullptr;
  TORCH_INTERNAL_ASSERT(tensor.scalar_type() == at::kFloat);
  return static_cast<float*>(const_cast<void*>(tensor.const_data_ptr())) + offset;
}

inline at::Tensor packed(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }

// Calls `body(begin, end)` on runs of rows that are worth a thread, if each has `width` elements.
template <class Body>
void for_rows(int64_t rows, int64_t width, const Body& body) {
  constexpr int64_t kGrain = 16384;
  parallel_for(rows, std::max<int64_t>(kGrain / width, 1), body);
}

// Returns `count` sums over all rows, to which `body(begin, end, sums)` adds. Blocks of rows are summed on their own,
// which keeps rounding small and the same for any number of threads.
template <class Body>
at::Tensor sum_over_rows(int64_t rows, int64_t count, const Body& body) {
  constexpr int64_t kBlock = 256;
  const int64_t blocks = at::divup(rows, kBlock);
  const at::Tensor parts = at::empty({blocks * count}, at::kFloat);
  for_rows(blocks, kBlock * count, [&](int64_t begin, int64_t end) {
    for (int64_t block = begin; block < end; ++block) {
      std::fill_n(floats(parts, block * count), count, 0);
      body(block * kBlock, std::min((block + 1) * kBlock, rows), floats(parts, block * count));
    }
  });
  return blocks == 1 ? parts : parts.view({blocks, count}).sum(0);
}

}  // namespace pipewright::kernels
