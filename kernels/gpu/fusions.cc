#include "kernels/gpu/fusions.h"

#include <ATen/ATen.h>
#include <absl/log/absl_check.h>

#include "kernels/gpu/launcher.h"

namespace pipewright::kernels::gpu {
namespace {

// Elementwise work, in which rows mean nothing, is cut into rows of this width.
constexpr int64_t kRun = 2048;

// A temporary lives until the kernel is started, and its device frees it in the order of its stream.
Floats floats(const at::Tensor& tensor) {
  if (!tensor.defined()) return {};
  ABSL_CHECK(takes(tensor.scalar_type()) && tensor.is_non_overlapping_and_dense());
  const at::ScalarType dtype = tensor.scalar_type();
  return {tensor.data_ptr(), dtype == at::kFloat  ? Floats::Type::kFloat
                             : dtype == at::kHalf ? Floats::Type::kHalf
                                                  : Floats::Type::kBFloat16};
}

at::Tensor packed(const at::Tensor& tensor) { return tensor.defined() ? tensor.contiguous() : tensor; }
at::Tensor fresh(const at::Tensor& like, at::ScalarType dtype) {
  return at::empty(like.sizes(), like.options().dtype(dtype));
}
Mask mask_of(const Dropout& dropout) { return {dropout.seed, static_cast<float>(dropout.probability)}; }
at::Tensor column_sums(const at::Tensor& tensor, at::ScalarType dtype) {
  return tensor.reshape({-1, tensor.size(-1)}).sum(0, false, at::kFloat).to(dtype);
}

}  // namespace

at::Tensor BiasActivation::forward(at::ScalarType dtype) const {
  at::Tensor y = fresh(x, dtype);
  launch(Activate{{x.numel(), bias.defined() ? bias.numel() : kRun},
                  kind,
                  floats(packed(x)),
                  floats(packed(bias)),
                  floats(packed(gate)),
                  floats(y)},
         x.device());
  return y;
}

std::array<at::Tensor, 3> BiasActivation::backward(const at::Tensor& dy) const {
  const at::Tensor dx = fresh(x, x.scalar_type());
  const at::Tensor dgate = gate.defined() ? fresh(x, gate.scalar_type()) : at::Tensor();
  launch(Activate{{x.numel(), bias.defined() ? bias.numel() : kRun},
                  kind,
                  floats(packed(x)),
                  floats(packed(bias)),
                  floats(packed(gate)),
                  floats(dx),
                  floats(packed(dy)),
                  floats(dgate)},
         x.device());
  return {dx, bias.defined() ? column_sums(dx, bias.scalar_type()) : at::Tensor(), dgate};
}

at::Tensor drop(const Dropout& dropout, const at::Tensor& x, const at::Tensor& residual, at::ScalarType dtype) {
  at::Tensor y = fresh(x, dtype);
  launch(Drop{{x.numel(), kRun}, mask_of(dropout), floats(packed(x)), floats(packed(residual)), floats(y)}, x.device());
  return y;
}

at::Tensor ResidualNorm::forward(const at::Tensor& x, const at::Tensor& residual, const at::Tensor& bias,
                                 at::ScalarType dtype) {
  const Rows rows{x.numel(), weight_.numel()};
  x_dtype_ = x.scalar_type();
  residual_dtype_ = residual.scalar_type();
  normed_ = fresh(x, dtype);
  inverses_ = at::empty({rows.size()}, x.options().dtype(at::kFloat));
  at::Tensor y = fresh(x, dtype);
  launch(AddNorm{rows, mask_of(dropout_), norm_, floats(packed(x)), floats(packed(residual)), floats(weight_),
                 floats(packed(bias)), floats(y), floats(normed_), floats(inverses_)},
         x.device());
  return y;
}

std::array<at::Tensor, 4> ResidualNorm::backward(const at::Tensor& dy) const {
  const at::Tensor dx = fresh(dy, x_dtype_);
  const at::Tensor dresidual = fresh(dy, residual_dtype_);
  launch(AddNormBackward{{dy.numel(), weight_.numel()},
                         mask_of(dropout_),
                         norm_,
                         floats(packed(dy)),
                         floats(weight_),
                         floats(normed_),
                         floats(inverses_),
                         floats(dx),
                         floats(dresidual)},
         dy.device());
  return {dx, dresidual, column_sums(dy * normed_, weight_.scalar_type()), column_sums(dy, weight_.scalar_type())};
}

void cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t ignored_label,
                   const at::Tensor& losses) {
  const Rows rows{logits.numel(), logits.size(1), floats(logits).skew()};
  launch(CrossEntropy{rows, floats(logits), floats(losses), labels.data_ptr<int64_t>(), ignored_label},
         logits.device());
}

at::Tensor scale_and_square(const at::Tensor& gradient, double factor) {
  const Rows rows{gradient.numel(), kRun, floats(gradient).skew()};
  const at::Tensor squares = at::empty({rows.size()}, gradient.options().dtype(at::kFloat));
  launch(ScaleAndSquare{rows, static_cast<float>(factor), floats(gradient), floats(squares)}, gradient.device());
  return squares.sum(at::kDouble);
}

}  // namespace pipewright::kernels::gpu
