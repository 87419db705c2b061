#include "kernels/unfused_rows.h"

#include <ATen/ATen.h>

#include "kernels/cpu/rows.h"
#include "kernels/loops.h"

namespace pipewright::kernels {
namespace {

using rows::Op;

at::Tensor draw(const rows::Instruction& mask, uint64_t seed, at::DimVector sizes) {
  sizes.push_back(mask.width);
  at::Tensor factors = at::ones(sizes, at::kFloat);
  for_rows(factors.numel() / mask.width, mask.width, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      cpu::drop({mask.number, seed}, row, mask.column, floats(factors, row * mask.width), mask.width);
  });
  return factors;
}

at::Tensor compute(Op op, const Tensors& x) {
  // clang-format off
  switch (op) {
    case Op::kSum: return x[0].sum(-1, /*keepdim=*/true);
    case Op::kLargest: return x[0].amax(-1, /*keepdim=*/true);
    case Op::kRoundToBFloat16: return x[0].to(at::kBFloat16).to(at::kFloat);
    case Op::kRoundToHalf: return x[0].to(at::kHalf).to(at::kFloat);
    case Op::kSqrt: return x[0].sqrt();
    case Op::kRsqrt: return x[0].rsqrt();
    case Op::kExp: return x[0].exp();
    case Op::kLog: return x[0].log();
    case Op::kTanh: return x[0].tanh();
    case Op::kSigmoid: return x[0].sigmoid();
    case Op::kErf: return x[0].erf();
    case Op::kSin: return x[0].sin();
    case Op::kCos: return x[0].cos();
    case Op::kAdd: return x[0] + x[1];
    case Op::kSub: return x[0] - x[1];
    case Op::kMul: return x[0] * x[1];
    case Op::kDiv: return x[0] / x[1];
    case Op::kLess: return x[0].lt(x[1]).to(at::kFloat);
    case Op::kLessOrEqual: return x[0].le(x[1]).to(at::kFloat);
    case Op::kSelect: return at::where(x[0].ne(0), x[1], x[2]);
    case Op::kLoad: case Op::kConstant: case Op::kMask: case Op::kStore: break;
  }
  // clang-format on
  TORCH_INTERNAL_ASSERT(false, rows::name_of(op), " is no arithmetic");
}

}  // namespace

void run_unfused(const rows::Program& program, const RowSpace& space, std::span<const at::Tensor> inputs,
                 std::span<const at::Tensor> outputs, std::span<const uint64_t> seeds) {
  const at::Device device = outputs.front().device();
  std::vector<int> uses(program.code.size());
  for (const rows::Instruction& one : program.code) {
    for (const int operand : one.operands()) ++uses[operand];
  }
  std::vector<at::Tensor> values;
  for (const rows::Instruction& one : program.code) {
    Tensors x;
    for (const int operand : one.operands())
      x.push_back(--uses[operand] > 0 ? values[operand] : std::move(values[operand]));
    at::Tensor& y = values.emplace_back();
    if (one.op == Op::kLoad) {
      y = inputs[one.slot].narrow(-1, one.column, one.width).to(at::kFloat);
    } else if (one.op == Op::kConstant) {
      y = at::full({1}, one.number, at::device(device).dtype(at::kFloat));
    } else if (one.op == Op::kMask) {
      y = draw(one, seeds[one.slot], space.sizes).to(device);
    } else if (one.op != Op::kStore) {
      y = compute(one.op, x);
    } else if (program.outputs[one.slot].rows == rows::Port::Rows::kOne) {
      at::DimVector sizes = space.sizes;
      sizes.push_back(one.width);
      const at::Tensor parts = outputs[one.slot].narrow(-1, one.column, one.width).zero_();
      parts[0].copy_(x[0].expand(sizes).reshape({-1, one.width}).sum(0));
    } else {
      outputs[one.slot].narrow(-1, one.column, one.width).copy_(x[0]);
    }
  }
}

}  // namespace pipewright::kernels
