#include "passes/row_lowering.h"

#include <ATen/ATen.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <torch/csrc/autograd/function.h>

#include <numbers>
#include <numeric>

#include "ir/operators.h"
#include "kernels/rows/launch.h"
#include "passes/fusion.h"

namespace pipewright {

using kernels::rows::Op;
using kernels::rows::Row;
// An operator gives a row for each of its results, or none if these arguments are not covered.
using Rows = absl::InlinedVector<Row, 1>;

// A rule sees its node through this. It may ask for anything: an argument of the wrong kind only fails the lowering.
class RowLowering::Operands {
 public:
  Operands(RowLowering& lowering, const Node& node) : lowering_(lowering), node_(node) {}

  // The argument is a tensor or a real number.
  Row operator[](int argument) {
    const std::optional<int> input = node_.input_for(argument);
    return input ? this->input(*input) : lowering_.builder_.constant(number(argument));
  }
  Row input(int position) { return lowering_.row_of(node_.inputs[position]); }

  bool has(int argument) const { return node_.input_for(argument) || (exists(argument) && !is_absent(argument)); }
  double number(int argument) {
    const bool is_real =
        exists(argument) && node_.arguments[argument].isScalar() && !node_.arguments[argument].isComplexDouble();
    return require(is_real) ? node_.arguments[argument].toScalar().toDouble() : 0;
  }
  double number_or(int argument, double otherwise) { return has(argument) ? number(argument) : otherwise; }

  // Requires the argument to name the last axis, alone or as a list of one.
  bool require_last_axis(int argument) {
    if (!require(exists(argument))) return false;
    const c10::IValue& given = node_.arguments[argument];
    const c10::IValue& axis = given.isList() && given.toListRef().size() == 1 ? given.toListRef().front() : given;
    return require(axis.isInt() && (axis.toInt() == -1 || axis.toInt() == std::ssize(op().result().sizes) - 1));
  }
  // Requires a reduction over the last axis that keeps it. Returns the first input.
  Row reduced(int axis_argument) {
    require_last_axis(axis_argument);
    require(op().result().sizes.size() == op().input(0).sizes.size());
    return input(0);
  }
  bool require(bool condition) {
    is_covered_ &= condition;
    return condition;
  }
  bool is_covered() const { return is_covered_; }

  Row mask(double probability, int width) {
    lowering_.draws_.push_back(node_.draw.value());
    return lowering_.builder_.mask(static_cast<int>(lowering_.draws_.size()) - 1, probability, width);
  }
  kernels::rows::Dtype dtype() const { return lowering_.space_.port_for(op().result()).dtype; }
  OperatorView op() const { return {lowering_.graph_, node_}; }

 private:
  bool exists(int argument) const { return argument < std::ssize(node_.arguments); }
  bool is_absent(int argument) const {
    return node_.arguments[argument].isNone() || node_.arguments[argument].isTensor();
  }

  RowLowering& lowering_;
  const Node& node_;
  bool is_covered_ = true;
};

namespace {

using Operands = RowLowering::Operands;

Row less(const Row& a, const Row& b) { return a.apply(Op::kLess, b); }
Row at_most(const Row& a, const Row& b) { return a.apply(Op::kLessOrEqual, b); }
Row inverse(const Row& x) { return x.constant(1) / x; }

template <Op kOp>
Rows unary(Operands& x) {
  return {x[0].apply(kOp)};
}

// In 16 bits, LibTorch would round a number before comparing it.
template <Op kOp, int kFirst>
Rows compare(Operands& x) {
  for (const ValueId input : x.op().node.inputs) x.require(x.op().graph.type(input).dtype == at::kFloat);
  return {x[kFirst].apply(kOp, x[1 - kFirst])};
}

Rows power(Operands& x) {
  const Row base = x[0];
  const double exponent = x.number(1);
  const double size = std::abs(exponent);
  if (size == 0.5) return {base.apply(exponent > 0 ? Op::kSqrt : Op::kRsqrt)};
  if (size != 1 && size != 2 && size != 3) return {};
  const Row product = size == 1 ? base : size == 2 ? base * base : base * base * base;
  return {exponent > 0 ? product : inverse(product)};
}

// A value is replaced where it lies `beyond` a bound, so a NaN stays.
Row bounded(Operands& x, Op beyond, std::optional<double> least, std::optional<double> most) {
  Row y = x[0];
  const auto bound = [&](double number) { return y.constant(number).rounded(x.dtype()); };
  if (least) y = y.apply(beyond, bound(*least)).select(bound(*least), y);
  if (most) y = bound(*most).apply(beyond, y).select(bound(*most), y);
  return y;
}

// LibTorch 2.10 lets a gradient through at the bound itself, and 2.14 does not.
bool clamp_has_gradient_at_bound() {
  const c10::InferenceMode ordinary(false);
  const at::AutoGradMode tracked(true);
  const at::Tensor x = at::zeros({1}, at::kFloat).requires_grad_();
  return (*x.clamp_min(0).grad_fn())({at::ones_like(x)}).front().item<float>() != 0;
}

Rows clamp(Operands& x, std::optional<int> least, std::optional<int> most) {
  static const Op beyond = clamp_has_gradient_at_bound() ? Op::kLess : Op::kLessOrEqual;
  const auto bound = [&](std::optional<int> argument) {
    return argument && x.has(*argument) ? std::optional(x.number(*argument)) : std::nullopt;
  };
  return {bounded(x, beyond, bound(least), bound(most))};
}

// (1 + tanh(u)) / 2 is sigmoid(2u).
Rows gelu(Operands& x) {
  const Row a = x[0];
  if (x.op().argument(1).toStringView() != "tanh")
    return {a * ((a * (std::numbers::sqrt2 / 2)).apply(Op::kErf) * 0.5 + 0.5)};
  constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return {a * (a * (a * a * (kLinear * 0.044715) + kLinear)).apply(Op::kSigmoid)};
}

// The arguments are (input, probability, training).
Rows dropout(Operands& x) {
  const double probability = x.number(1);
  if (x.number(2) == 0 || probability == 0) return {x[0]};
  x.require(probability > 0 && static_cast<float>(probability) < 1);
  return {x[0] * x.mask(probability, x[0].width())};
}

// Where LibTorch takes a root of zero, it gives no gradient.
Row root_or_zero(const Row& x) {
  const Row is_zero = at_most(x, x.constant(0));
  return is_zero.select(x.constant(0), is_zero.select(x.constant(1), x).apply(Op::kSqrt));
}

// The arguments are (input, axes, whether it is unbiased or else the correction, ...).
Row variance(Operands& x) {
  const Row deviation = x.reduced(1) - x[0].mean();
  const double freedom = deviation.width() - x.number_or(2, 1);
  x.require(freedom > 0);
  return (deviation * deviation).sum() / freedom;
}

// The arguments are (input, order, axes, ...).
Rows vector_norm(Operands& x) {
  x.require(x.number_or(1, 2) == 2);
  return {root_or_zero((x.reduced(2) * x[0]).sum())};
}

// The arguments are (input, axis, dtype), and the input is converted first.
template <bool kLogarithm>
Rows softmax(Operands& x) {
  x.require_last_axis(1);
  const Row input = x[0].rounded(x.dtype());
  const Row shifted = input - input.largest();
  const Row powers = shifted.apply(Op::kExp);
  return {kLogarithm ? shifted - powers.sum().apply(Op::kLog) : powers * inverse(powers.sum())};
}

// The calls are layer_norm(input, shape, weight, bias, epsilon, cuDNN) and rms_norm(input, shape, weight, epsilon).
template <bool kCentered>
Rows norm(Operands& x) {
  x.require(x.op().argument(1).toListRef().size() == 1);
  Row y = kCentered ? x[0] - x[0].mean() : x[0];
  y = y * ((y * y).mean() + x.number_or(kCentered ? 4 : 3, std::numeric_limits<float>::epsilon())).apply(Op::kRsqrt);
  if (x.has(2)) y = y * x[2];
  return {kCentered && x.has(3) ? y + x[3] : y};
}

// A view's offset says where it starts, however the operator's arguments are spelt.
template <int kAxisArgument>
Rows cut(Operands& x) {
  const auto& [graph, node] = x.op();
  const TensorType& whole = graph.type(node.inputs[0]);
  if (node.inputs.size() > 1 || !x.require_last_axis(kAxisArgument) || whole.strides.back() != 1) return {};
  Rows parts;
  for (const ValueId output : node.outputs) {
    const TensorType& part = graph.type(output);
    const int64_t begin = part.offset - whole.offset;
    if (part.strides.back() != 1 || begin < 0 || begin + part.sizes.back() > whole.sizes.back()) return {};
    parts.push_back(x[0].slice(static_cast<int>(begin), static_cast<int>(begin + part.sizes.back())));
  }
  return parts;
}

// Joining to nothing, as to an empty cache of keys, is a copy on any axis.
Rows join(Operands& x) {
  Rows parts;
  for (int input = 0; input < std::ssize(x.op().node.inputs); ++input) {
    if (x.op().input(input).numel() > 0) parts.push_back(x.input(input));
  }
  if (parts.size() > 1) x.require_last_axis(1);
  return {std::accumulate(parts.begin() + 1, parts.end(), parts.front(), std::mem_fn(&Row::then))};
}

struct Entry {
  std::string_view names;  // These are separated by spaces. The form that works in place is the same.
  Rows (*lower)(Operands& x);
  std::string_view rewrite = kRowPrograms;
};

// clang-format off
constexpr Entry kEntries[] = {
    {"add", [](Operands& x) -> Rows { return {x[0] + x[1] * x[2]}; }},
    {"sub", [](Operands& x) -> Rows { return {x[0] - x[1] * x[2]}; }},
    {"rsub", [](Operands& x) -> Rows { return {x[1] - x[0] * x[2]}; }},
    {"mul multiply", [](Operands& x) -> Rows { return {x[0] * x[1]}; }},
    {"div divide true_divide", [](Operands& x) { return x.has(2) ? Rows() : Rows{x[0] / x[1]}; }},
    {"addcmul", [](Operands& x) -> Rows { return {x[0] + x[1] * x[2] * x[3]}; }},
    {"neg", [](Operands& x) -> Rows { return {x[0] * -1}; }},
    {"abs", [](Operands& x) -> Rows { return {x[0] * (less(x[0].constant(0), x[0]) - less(x[0], x[0].constant(0)))}; }},
    {"square", [](Operands& x) -> Rows { return {x[0] * x[0]}; }},
    {"reciprocal", [](Operands& x) -> Rows { return {inverse(x[0])}; }},
    {"pow", power},
    {"sqrt", unary<Op::kSqrt>},
    {"rsqrt", unary<Op::kRsqrt>},
    {"exp", unary<Op::kExp>},
    {"log", unary<Op::kLog>},
    {"tanh", unary<Op::kTanh>},
    {"sigmoid", unary<Op::kSigmoid>},
    {"erf", unary<Op::kErf>},
    {"sin", unary<Op::kSin>},
    {"cos", unary<Op::kCos>},
    {"lt", compare<Op::kLess, 0>},
    {"gt", compare<Op::kLess, 1>},
    {"le", compare<Op::kLessOrEqual, 0>},
    {"ge", compare<Op::kLessOrEqual, 1>},
    {"where", [](Operands& x) -> Rows { return {x[0].select(x[1], x[2])}; }},
    {"masked_fill", [](Operands& x) -> Rows { return {x[1].select(x[2], x[0])}; }},
    {"clamp clip", [](Operands& x) { return clamp(x, 1, 2); }},
    {"clamp_min", [](Operands& x) { return clamp(x, 1, {}); }},
    {"clamp_max", [](Operands& x) { return clamp(x, {}, 1); }},
    {"hardtanh", [](Operands& x) -> Rows { return {bounded(x, Op::kLessOrEqual, x.number(1), x.number(2))}; }},
    {"relu6", [](Operands& x) -> Rows { return {bounded(x, Op::kLessOrEqual, 0, 6)}; }},
    {"relu", [](Operands& x) -> Rows { return {bounded(x, Op::kLessOrEqual, 0, {})}; }},
    {"leaky_relu", [](Operands& x) -> Rows { return {less(x[0].constant(0), x[0]).select(x[0], x[0] * x[1])}; }},
    {"silu", [](Operands& x) -> Rows { return {x[0] * x[0].apply(Op::kSigmoid)}; }, "activation"},
    {"gelu", gelu, "activation"},
    {"dropout", dropout, "dropout"},
    {"to type_as contiguous clone alias", [](Operands& x) -> Rows { return {x[0]}; }},
    {"sum", [](Operands& x) -> Rows { return {x.reduced(1).sum()}; }},
    {"mean", [](Operands& x) -> Rows { return {x.reduced(1).mean()}; }},
    {"var", [](Operands& x) -> Rows { return {variance(x)}; }},
    {"std", [](Operands& x) -> Rows { return {root_or_zero(variance(x))}; }},
    {"norm linalg_vector_norm", vector_norm},
    {"softmax", softmax<false>},
    {"log_softmax", softmax<true>},
    {"layer_norm", norm<true>, "norm"},
    {"rms_norm", norm<false>, "norm"},
    {"slice narrow", cut<1>},
    {"chunk split split_with_sizes", cut<2>},
    {"cat concat concatenate", join},
};
// clang-format on

const Entry* entry_for(const Node& node) {
  static const auto& by_name = *[] {
    auto* entries = new absl::flat_hash_map<std::string_view, const Entry*>;
    for (const Entry& entry : kEntries) {
      for (const std::string_view name : absl::StrSplit(entry.names, ' ')) entries->emplace(name, &entry);
    }
    return entries;
  }();
  if (node.op == nullptr || node.inputs.empty() || node.autocast) return nullptr;
  const std::string_view name = absl::StripSuffix(node.op->builtin, "_");
  const auto found = by_name.find(name);
  const bool has_parts = node.is_view && std::ranges::count(node.outputs, kNoValue) == 0;
  return found != by_name.end() && (has_parts || applies(&node, name)) ? found->second : nullptr;
}

bool is_plain(const TensorType& type) {
  constexpr int64_t kWidest = 1 << 20;
  const int64_t width = type.sizes.empty() ? 1 : type.sizes.back();
  return type.strides.size() == type.sizes.size() && type.sizes.size() <= kernels::rows::kMostAxes + 1 &&
         type.numel() > 0 && width <= kWidest && type.numel() / width < int64_t{1} << 30;
}

// Masks, integers and single doubles are converted on the way in. Only a comparison's result is not floating.
bool has_covered_types(const Graph& graph, const Node& node) {
  const auto can_read = [&](ValueId input) {
    const TensorType& type = graph.type(input);
    if (node.op->definition->movement == Movement::kJoin && type.numel() == 0) return !type.requires_grad;
    const bool is_number = type.dtype == at::kDouble && type.sizes.empty() && !type.requires_grad;
    return is_plain(type) && (kernels::row_dtype(type.dtype) || at::isIntegralType(type.dtype, true) || is_number);
  };
  const auto can_make = [&](ValueId output) {
    if (output == kNoValue) return true;
    const TensorType& type = graph.type(output);
    const bool compares = node.is("lt") || node.is("gt") || node.is("le") || node.is("ge");
    return is_plain(type) && !type.sizes.empty() && (type.strides.back() == 1 || type.sizes.back() == 1) &&
           (kernels::row_dtype(type.dtype) || compares);
  };
  return std::ranges::all_of(node.inputs, can_read) && std::ranges::all_of(node.outputs, can_make);
}

}  // namespace

std::optional<std::string_view> row_rewrite_of(const Graph& graph, const Node& node) {
  const Entry* entry = entry_for(node);
  if (entry == nullptr || !has_covered_types(graph, node)) return std::nullopt;
  const TensorType& result = graph.type(node.result());
  return RowLowering(graph, {result.sizes, result.strides}).add(node) ? std::optional(entry->rewrite) : std::nullopt;
}

bool RowLowering::add(const Node& node) {
  Operands operands(*this, node);
  const Rows results = entry_for(node)->lower(operands);
  if (results.empty() || !operands.is_covered()) return false;
  for (size_t i = 0; const ValueId output : node.outputs) {
    if (output == kNoValue) continue;
    const kernels::rows::Port port = space_.port_for(graph_.type(output));
    // Each result is rounded as LibTorch's would be, so that the backward can read it in place of computing it.
    rows_[output] = results.at(i++).rounded(port.dtype).broadcast(port.width);
  }
  return true;
}

void RowLowering::alias(ValueId value, ValueId source) {
  Row row = row_of(source);
  rows_[value] = std::move(row);
}

kernels::rows::Program RowLowering::finish(std::span<const ValueId> outputs) {
  for (const ValueId output : outputs) builder_.store(space_.port_for(graph_.type(output)), rows_.at(output));
  return builder_.finish();
}

Row RowLowering::row_of(ValueId value) {
  if (const auto found = rows_.find(value); found != rows_.end()) return found->second;
  inputs_.push_back(value);
  return rows_[value] = builder_.load(space_.port_for(graph_.type(value)));
}

}  // namespace pipewright
