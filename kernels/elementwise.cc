#include "kernels/elementwise.h"

#include "kernels/cpu/rows.h"
#include "kernels/loops.h"

namespace pipewright::kernels {

at::Tensor activate(Activation kind, const at::Tensor& x, const at::Tensor& gate) {
  const at::Tensor input = packed(x);
  const at::Tensor factor = packed(gate);
  at::Tensor y = at::empty(x.sizes(), at::kFloat);
  for_rows(x.numel(), 1, [&](int64_t begin, int64_t end) {
    cpu::activate(kind, floats(input, begin), floats(factor, begin), floats(y, begin), end - begin);
  });
  return y;
}

std::pair<at::Tensor, at::Tensor> activate_backward(Activation kind, const at::Tensor& x, const at::Tensor& gate,
                                                    const at::Tensor& dy) {
  const at::Tensor input = packed(x);
  const at::Tensor factor = packed(gate);
  const at::Tensor gradient = packed(dy);
  const at::Tensor dx = at::empty(x.sizes(), at::kFloat);
  const at::Tensor dgate = gate.defined() ? at::empty(x.sizes(), at::kFloat) : at::Tensor();
  for_rows(x.numel(), 1, [&](int64_t begin, int64_t end) {
    cpu::activate_backward(kind, floats(input, begin), floats(factor, begin), floats(gradient, begin),
                           floats(dx, begin), floats(dgate, begin), end - begin);
  });
  return {dx, dgate};
}

at::Tensor drop(const Dropout& dropout, const at::Tensor& x, const at::Tensor& residual) {
  constexpr int64_t kRow = 4096;
  const at::Tensor input = packed(x);
  const at::Tensor addend = packed(residual);
  at::Tensor y = at::empty(x.sizes(), at::kFloat);
  for_rows(at::divup(x.numel(), kRow), kRow, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t start = row * kRow;
      cpu::drop(dropout, row, floats(input, start), floats(addend, start), floats(y, start),
                std::min(kRow, x.numel() - start));
    }
  });
  return y;
}

}  // namespace pipewright::kernels
