// These functions compute matrix products of any floating dtype and any strides, with the library that suits their
// size.
//
// oneDNN takes fp32 matmuls that are large enough to repay its cost for a call: it is as fast as MKL on Intel's
// processors and about twice as fast on AMD's. The choice is never timed, so results repeat bit for bit.
#pragma once

#include <ATen/core/Tensor.h>

namespace pipewright::kernels {

// Returns a b + bias. The bias has an element for each column or is undefined.
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {});

// `add_matmul` adds a b times `factor` to `sum`, and `add_rows` adds the sum of a's rows. Both overwrite `sum` if it is
// `empty`. `sum` may have a wider dtype, and a GPU's product then adds to it directly.
void add_matmul(const at::Tensor& sum, bool empty, const at::Tensor& a, const at::Tensor& b, double factor = 1);
void add_rows(const at::Tensor& sum, bool empty, const at::Tensor& a);

}  // namespace pipewright::kernels
