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
  ABSL_CHECK(takes(tensor.scalar_type()) && tensor.is_non_overlapping_and_dense());
  const at::ScalarType dtype = tensor.scalar_type();
  return {tensor.data_ptr(), dtype == at::kFloat  ? Floats::Type::kFloat
                             : dtype == at::kHalf ? Floats::Type::kHalf
                                                  : Floats::Type::kBFloat16};
}

}  // namespace

void cross_entropy(const at::Tensor& logits, const at::Tensor& labels, int64_t ignored_label, const at::Tensor& losses,
                   float gain) {
  const Rows rows{logits.numel(), logits.size(1), floats(logits).skew()};
  launch(CrossEntropy{rows, floats(logits), floats(losses), labels.data_ptr<int64_t>(), ignored_label, gain},
         logits.device());
}

at::Tensor scale_and_square(const at::Tensor& gradient, double factor) {
  const Rows rows{gradient.numel(), kRun, floats(gradient).skew()};
  const at::Tensor squares = at::empty({rows.size()}, gradient.options().dtype(at::kFloat));
  launch(ScaleAndSquare{rows, static_cast<float>(factor), floats(gradient), floats(squares)}, gradient.device());
  return squares;
}

}  // namespace pipewright::kernels::gpu
