#include "kernels/rows/derivative.h"

#include <algorithm>
#include <numbers>
#include <optional>

#include "kernels/rows/builder.h"

namespace pipewright::kernels::rows {
namespace {

// Returns what the gradient `dy` of y = op(x...) gives to one operand, if anything.
std::optional<Row> pull_back(Op op, int operand, std::span<const Row> x, const Row& y, const Row& dy) {
  const Row zero = y.constant(0);
  switch (op) {
    case Op::kSum:
      return dy.broadcast(x[0].width());
    case Op::kRoundToBFloat16:
    case Op::kRoundToHalf:
    case Op::kAdd:
      return dy;
    case Op::kSqrt:
      return dy / (y * 2);
    case Op::kRsqrt:
      return dy * -0.5 * (y * y * y);
    case Op::kExp:
      return dy * y;
    case Op::kLog:
      return dy / x[0];
    case Op::kTanh:
      return dy * (1 - y * y);
    case Op::kSigmoid:
      return dy * (y * (1 - y));
    case Op::kErf:
      return dy * (x[0] * x[0] * -1).apply(Op::kExp) * (2 * std::numbers::inv_sqrtpi);
    case Op::kSin:
      return dy * x[0].apply(Op::kCos);
    case Op::kCos:
      return dy * x[0].apply(Op::kSin) * -1;
    case Op::kSub:
      return operand == 0 ? dy : dy * -1;
    case Op::kMul:
      return dy * x[1 - operand];
    case Op::kDiv:
      return operand == 0 ? dy / x[1] : dy * y / (x[1] * -1);
    case Op::kSelect:
      if (operand == 0) return std::nullopt;
      return operand == 1 ? x[0].select(dy, zero) : x[0].select(zero, dy);
    default:
      return std::nullopt;
  }
}

void accumulate(std::optional<Row>& sum, const Row& term) { sum = sum ? *sum + term : term; }

// A Sweep makes the backward that reads a given set of the forward's outputs, rather than computing them again.
class Sweep {
 public:
  Sweep(const Program& forward, unsigned kept_outputs) : forward_(forward) {
    for (const Port& port : forward.inputs) inputs_.push_back(builder_.load(port));
    std::vector<Row> outputs;
    for (const Port& port : forward.outputs) outputs.push_back(builder_.load(port));
    for (const Port& port : forward.outputs) gradients_.push_back(builder_.load(port));

    std::vector<std::optional<Row>> stored(forward.code.size());
    for (const Instruction& one : forward.code) {
      if (one.op != Op::kStore || (kept_outputs >> one.slot & 1) == 0) continue;
      const int value = one.operands()[0];
      stored[value] = outputs[one.slot].slice(one.column, one.column + forward.code[value].width);
    }
    for (size_t index = 0; index < stored.size(); ++index)
      values_.push_back(stored[index] ? *stored[index] : compute(forward.code[index]));
  }

  Derivative run(const std::vector<bool>& wanted, const std::vector<bool>& given) && {
    std::vector<std::optional<Row>> of_values(forward_.code.size());
    std::vector<std::optional<Row>> of_inputs(inputs_.size());
    const auto give = [&](int value, const Row& term) {
      accumulate(of_values[value], forward_.code[value].width == 1 ? term.sum() : term);
    };
    for (auto index = std::ssize(forward_.code) - 1; index >= 0; --index) {
      const Instruction& one = forward_.code[index];
      if (one.op == Op::kStore && given[one.slot])
        give(one.operands()[0], gradients_[one.slot].slice(one.column, one.column + one.width));
      if (!of_values[index]) continue;
      const Row dy = of_values[index]->broadcast(one.width);
      if (one.op == Op::kLoad && wanted[one.slot]) accumulate(of_inputs[one.slot], among_zeros(dy, one));
      const std::vector<Row> x = operands_of(one);
      const bool is_square = one.op == Op::kMul && one.operands()[0] == one.operands()[1];
      for (int operand = is_square ? 1 : 0; operand < std::ssize(x); ++operand) {
        if (const std::optional<Row> term = pull_back(one.op, operand, x, values_[index], is_square ? dy * 2 : dy))
          give(one.operands()[operand], *term);
      }
    }
    Derivative derivative;
    for (size_t input = 0; input < inputs_.size(); ++input) {
      derivative.gradients.push_back(of_inputs[input] ? hand_out(*of_inputs[input], forward_.inputs[input])
                                                      : Derivative::kNoGradient);
    }
    derivative.program = builder_.finish();
    return derivative;
  }

 private:
  std::vector<Row> operands_of(const Instruction& one) const {
    std::vector<Row> operands;
    for (const int operand : one.operands()) operands.push_back(values_[operand]);
    return operands;
  }

  Row compute(const Instruction& one) {
    const std::vector<Row> x = operands_of(one);
    const int end = one.column + one.width;
    if (one.op == Op::kLoad) return inputs_[one.slot].slice(one.column, end);
    if (one.op == Op::kConstant) return builder_.constant(one.number);
    if (one.op == Op::kMask) return builder_.mask(one.slot, one.number, end).slice(one.column, end);
    if (one.op == Op::kStore) return x[0];
    if (one.is_reduction()) return one.op == Op::kSum ? x[0].sum() : x[0].largest();
    return x.size() == 1 ? x[0].apply(one.op) : x.size() == 2 ? x[0].apply(one.op, x[1]) : x[0].select(x[1], x[2]);
  }

  Row among_zeros(const Row& part, const Instruction& load) {
    const int width = forward_.inputs[load.slot].width;
    const Row zeros = builder_.constant(0).broadcast(width);
    return zeros.slice(0, load.column).then(part).then(zeros.slice(load.column + load.width, width));
  }

  int hand_out(const Row& gradient, Port port) {
    if (port.rows != Port::Rows::kOwn) port.dtype = Dtype::kFloat;
    if (port.rows == Port::Rows::kRepeated) port.rows = Port::Rows::kOwn;
    for (int index = 0; index < std::ssize(gradients_); ++index) {
      if (gradients_[index] == gradient && ports_[index].dtype == port.dtype && ports_[index].rows == port.rows)
        return index;
    }
    builder_.store(port, gradient);
    gradients_.push_back(gradient);
    ports_.push_back(port);
    return static_cast<int>(gradients_.size()) - 1;
  }

  const Program& forward_;
  Builder builder_;
  std::vector<Row> inputs_;
  std::vector<Row> values_;  // There is one for each instruction of the forward.
  // These two list the gradients that exist as tensors: the given ones, and then the stored ones.
  std::vector<Row> gradients_;
  std::vector<Port> ports_ = forward_.outputs;
};

// Returns the bytes that are kept for each row, and then the work.
std::pair<int64_t, size_t> cost_of(const Program& backward, size_t kept_ports) {
  int64_t bytes = 0;
  for (size_t input = 0; input < kept_ports; ++input) {
    const auto [dtype, width, rows] = backward.inputs[input];
    if (rows == Port::Rows::kOwn && backward.reads(static_cast<int>(input))) bytes += int64_t{width} * bytes_of(dtype);
  }
  return {bytes, backward.code.size()};
}

}  // namespace

Derivative derive(const Program& forward, const std::vector<bool>& wanted, const std::vector<bool>& given) {
  std::vector<Derivative> choices;
  for (unsigned kept = 0; kept < 1U << forward.outputs.size(); ++kept)
    choices.push_back(Sweep(forward, kept).run(wanted, given));
  return std::move(*std::ranges::min_element(choices, {}, [&](const Derivative& choice) {
    return cost_of(choice.program, forward.inputs.size() + forward.outputs.size());
  }));
}

}  // namespace pipewright::kernels::rows
