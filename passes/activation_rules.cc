// This rule fuses GELU, SiLU and their gated forms, in fp32.
#include <ATen/ATen.h>

#include <cmath>
#include <map>
#include <numbers>

#include "kernels/elementwise.h"
#include "passes/matcher.h"

namespace pipewright {
namespace {

using kernels::Activation;

struct Activated {
  Activation kind;
  ValueId x;
};

// 0.5 x (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) can be spelt in many orders and groupings. So the arithmetic is
// multiplied out, as a polynomial in x and one tanh, and its coefficients are compared.
class SpeltGelu {
 public:
  SpeltGelu(const Matcher& matcher, const Node& last) : matcher_(matcher), last_(last) {}

  std::optional<ValueId> input() {
    ValueIds values;
    collect(result_of(last_), kDepth, values);
    const auto tanh = std::ranges::find_if(values, [&](ValueId value) { return applies(before(value), "tanh"); });
    if (tanh == values.end()) return std::nullopt;
    tanh_ = *tanh;

    const double root = std::sqrt(2 / std::numbers::pi);
    for (const ValueId x : values) {
      x_ = x;
      if (equals(result_of(last_), {{{1, 0}, 0.5}, {{1, 1}, 0.5}}) &&
          equals(before(tanh_)->inputs[0], {{{1, 0}, root}, {{3, 0}, root * 0.044715}})) {
        return x;
      }
    }
    return std::nullopt;
  }

 private:
  // The map gives the coefficient for each pair of powers of x and the tanh. It is empty if a value is no such
  // polynomial.
  using Polynomial = std::map<std::pair<int, int>, double>;
  static constexpr int kDepth = 6;

  static Polynomial times(const Polynomial& left, const Polynomial& right) {
    Polynomial result;
    for (const auto& [a, p] : left) {
      for (const auto& [b, q] : right) result[{a.first + b.first, a.second + b.second}] += p * q;
    }
    return result;
  }

  const Node* before(ValueId value) const { return matcher_.before(last_, value); }

  // Returns null unless the value is a sum, an elementwise product or a power of fp32 tensors and real numbers.
  const Node* arithmetic(ValueId value) const {
    const Node* node = before(value);
    const bool known = applies(node, "mul") || applies(node, "pow") ||
                       (applies(node, "add") && node->arguments[2].toScalar().equal(1));
    return known && node->input_for(0) && matcher_.all_are(node->inputs, at::kFloat) &&
                   matcher_.all_are({&value, 1}, at::kFloat)
               ? node
               : nullptr;
  }

  void collect(ValueId value, int depth, ValueIds& values) const {
    values.push_back(value);
    if (const Node* node = arithmetic(value); node != nullptr && depth > 0) {
      for (const ValueId input : node->inputs) collect(input, depth - 1, values);
    }
  }

  Polynomial expand(ValueId value, int depth) const {
    if (value == x_ || value == tanh_) return {{{value == x_, value == tanh_}, 1}};
    const Node* node = depth > 0 ? arithmetic(value) : nullptr;
    if (node == nullptr) return {};
    Polynomial left = expand(node->inputs[0], depth - 1);
    const Polynomial right = node->inputs.size() > 1 ? expand(node->inputs[1], depth - 1)
                                                     : Polynomial{{{0, 0}, node->arguments[1].toScalar().toDouble()}};
    if (applies(node, "mul")) return times(left, right);
    if (applies(node, "add") && !left.empty() && !right.empty()) {
      for (const auto& [powers, coefficient] : right) left[powers] += coefficient;
      return left;
    }
    if (right == Polynomial{{{0, 0}, 2}} && applies(node, "pow")) return times(left, left);
    if (right == Polynomial{{{0, 0}, 3}} && applies(node, "pow")) return times(left, times(left, left));
    return {};
  }

  // Compares the coefficients as closely as fp32 can tell.
  bool equals(ValueId value, const Polynomial& expected) const {
    return std::ranges::equal(expand(value, kDepth), expected, [](const auto& a, const auto& b) {
      return a.first == b.first && std::abs(a.second / b.second - 1) < 1e-7;
    });
  }

  const Matcher& matcher_;
  const Node& last_;
  ValueId x_ = kNoValue;
  ValueId tanh_ = kNoValue;
};

std::optional<Activated> activation_at(const Matcher& matcher, const Node* node) {
  if (applies(node, "silu")) return Activated{Activation::kSilu, node->inputs[0]};
  if (applies(node, "gelu")) {
    return Activated{node->arguments[1].toStringView() == "tanh" ? Activation::kGeluTanh : Activation::kGelu,
                     node->inputs[0]};
  }
  const std::optional<ValueId> x = applies(node, "mul") ? SpeltGelu(matcher, *node).input() : std::nullopt;
  return x ? std::optional(Activated{Activation::kGeluTanh, *x}) : std::nullopt;
}

Kernel::Result run_activation(Activation kind, const Kernel::Call& call) {
  const at::Tensor gate = call.optional_input(1);
  return {{kernels::activate(kind, call.inputs[0], gate)},
          [kind, x = call.inputs[0], gate](const Tensors& given) -> Kernel::Gradients {
            const at::Tensor& dy = given[0];
            const auto [dx, dgate] = kernels::activate_backward(kind, x, gate, dy);
            return {dx, dgate};
          }};
}

}  // namespace

std::optional<GatedActivation> gated_activation_at(const Matcher& matcher, const Node& node) {
  std::optional<Activated> found = activation_at(matcher, &node);
  ValueIds inputs;
  if (!found && applies(&node, "mul") && node.inputs.size() == 2 &&
      matcher.type(node.inputs[0]).sizes == matcher.type(node.inputs[1]).sizes) {
    for (int side = 0; side < 2 && !found; ++side) {
      found = activation_at(matcher, matcher.only_for(node, node.inputs[side]));
      inputs = {node.inputs[1 - side]};
    }
  }
  if (!found) return std::nullopt;
  inputs.insert(inputs.begin(), found->x);
  return GatedActivation{found->kind, inputs};
}

std::optional<Rewrite> match_activation(const Matcher& matcher, const Node& node) {
  const std::optional<GatedActivation> found = gated_activation_at(matcher, node);
  if (!found || !matcher.all_are(found->inputs, at::kFloat)) return std::nullopt;
  return Rewrite{found->inputs,
                 {std::bind_front(run_activation, found->kind), computed_times(matcher.graph(), node, found->inputs)}};
}

}  // namespace pipewright
