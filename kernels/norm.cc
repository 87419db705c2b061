#include "kernels/norm.h"

#include "kernels/cpu/rows.h"
#include "kernels/loops.h"

namespace pipewright::kernels {

RowNorm::RowNorm(Norm norm, const at::Tensor& x, const at::Tensor& weight)
    : norm_(norm),
      x_(packed(x)),
      weight_(packed(weight)),
      moments_(at::empty({x.numel() / weight.numel(), 2}, at::kFloat)) {}

at::Tensor RowNorm::forward(const at::Tensor& bias) {
  const int64_t width = weight_.numel();
  const at::Tensor shift = packed(bias);
  at::Tensor y = at::empty(x_.sizes(), at::kFloat);
  for_rows(moments_.size(0), width,
           [&, x = floats(x_), weight = floats(weight_), bias = floats(shift), y = floats(y),
            moments = floats(moments_)](int64_t begin, int64_t end) {
             for (int64_t row = begin; row < end; ++row) {
               const auto [mean, inverse] =
                   cpu::normalize(norm_, x + row * width, weight, bias, y + row * width, width);
               moments[2 * row] = mean;
               moments[2 * row + 1] = inverse;
             }
           });
  return y;
}

NormGradients RowNorm::backward(const at::Tensor& dy) const {
  const int64_t width = weight_.numel();
  const at::Tensor gradient = packed(dy);
  const at::Tensor dx = at::empty(x_.sizes(), at::kFloat);
  const auto add_rows = [&, x = floats(x_), weight = floats(weight_), dy = floats(gradient), dx = floats(dx),
                         moments = floats(moments_)](int64_t begin, int64_t end, float* sums) {
    for (int64_t row = begin; row < end; ++row) {
      cpu::normalize_backward(norm_, {moments[2 * row], moments[2 * row + 1]}, x + row * width, weight,
                              dy + row * width, dx + row * width, sums, sums + width, width);
    }
  };
  const at::Tensor sums = sum_over_rows(moments_.size(0), 2 * width, add_rows);
  const auto like_weight = [&](int64_t offset) { return sums.as_strided(weight_.sizes(), weight_.strides(), offset); };
  return {dx, like_weight(0), like_weight(width)};
}

}  // namespace pipewright::kernels
