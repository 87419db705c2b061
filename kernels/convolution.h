// This kernel computes a convolution of any floating dtype and any number of axes, and each of its three gradients
// separately.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace pipewright::kernels {

struct Convolution {
  // Each vector has one element for each axis after the channels.
  std::vector<int64_t> stride;
  std::vector<int64_t> padding;
  std::vector<int64_t> dilation;
  std::vector<int64_t> output_padding;
  int64_t groups = 1;
  bool transposed = false;

  // Returns the tensor in the layout that the other methods want for `x` and `dy`. For fp32 images that is
  // channels-last, the layout that oneDNN computes in.
  static at::Tensor laid_out(const at::Tensor& tensor);

  // The bias may be undefined.
  at::Tensor forward(const at::Tensor& x, const at::Tensor& w, const at::Tensor& bias) const;
  at::Tensor x_gradient(const at::Tensor& x, const at::Tensor& w, const at::Tensor& dy) const;
  // These add to `sum`, or overwrite it if it is `empty`.
  void add_w_gradient(const at::Tensor& sum, bool empty, const at::Tensor& x, const at::Tensor& w,
                      const at::Tensor& dy) const;
  static void add_bias_gradient(const at::Tensor& sum, bool empty, const at::Tensor& dy);
};

}  // namespace pipewright::kernels
