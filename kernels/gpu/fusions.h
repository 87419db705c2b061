// These functions run the hand-written GPU kernels on tensors in fp32, bf16 or fp16. The arithmetic is in fp32. Nothing
// here waits for the device.
#pragma once

#include <ATen/core/Tensor.h>

namespace pipewright::kernels::gpu {

inline bool takes(at::ScalarType dtype) { return dtype == at::kFloat || dtype == at::kBFloat16 || dtype == at::kHalf; }

// Fills `losses`, and turns `logits` into their gradient times `gain`. All tensors are contiguous.
void cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t ignored_label, const at::Tensor& losses,
                   float gain = 1);

// Multiplies a dense tensor by `factor`, and returns sums of its squares, which are left to be added up.
at::Tensor scale_and_square(const at::Tensor& gradient, double factor);

}  // namespace pipewright::kernels::gpu
