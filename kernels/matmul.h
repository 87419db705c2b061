// Matrix products of any floating dtype and any strides, by the library that suits their size.
//
// oneDNN takes fp32 products that are large enough to repay its cost for a call: it is as fast as MKL on Intel's
// processors and about twice as fast on AMD's. The choice is never timed, so results repeat bit for bit.
#pragma once

#include <ATen/core/Tensor.h>

namespace pipewright::kernels {

// a b + bias, which has an element for each column or is undefined.
at::Tensor matmul(const at::Tensor& a, const at::Tensor& b, const at::Tensor& bias = {});

// These add to `sum`, or overwrite it if it is `empty`: a b, and the sum of a's rows. It may have a wider dtype.
void add_matmul(const at::Tensor& sum, bool empty, const at::Tensor& a, const at::Tensor& b);
void add_rows(const at::Tensor& sum, bool empty, const at::Tensor& a);

}  // namespace pipewright::kernels
