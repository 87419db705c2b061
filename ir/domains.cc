#include "ir/domains.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/strip.h>

#include "ir/operators.h"

namespace pipewright {
namespace {

// A positive value is at least kLeast, so that its powers down to -3/2 are finite in fp32.
enum class Sign : uint8_t { kAny, kNonNegative, kPositive };
constexpr double kLeast = 1e-20;

class Domains {
 public:
  explicit Domains(const Graph& graph) : graph_(graph), signs_(graph.values.size()) {}

  bool visit(const Node& node) {
    if (node.op == nullptr || node.is_check() || node.inputs.empty() || node.write_through_view() != nullptr)
      return false;
    const std::string_view name = absl::StripSuffix(node.op->builtin, "_");
    const Sign sign = sign_of(node, name);
    for (const ValueId output : node.outputs) {
      // fp16 has no numbers that small.
      if (output != kNoValue)
        signs_[output] = graph_.type(output).dtype == at::kHalf ? std::min(sign, Sign::kNonNegative) : sign;
    }
    return is_total(node, name);
  }

 private:
  static std::optional<double> number(const Node& node, size_t argument) {
    const bool is_real =
        argument < node.arguments.size() && (node.arguments[argument].isDouble() || node.arguments[argument].isInt());
    return is_real ? std::optional(node.arguments[argument].toScalar().toDouble()) : std::nullopt;
  }

  Sign operand(const Node& node, int argument) const {
    if (const std::optional<int> input = node.input_for(argument)) return signs_[node.inputs[*input]];
    const double value = number(node, argument).value_or(-1);
    return value >= kLeast ? Sign::kPositive : value >= 0 ? Sign::kNonNegative : Sign::kAny;
  }

  Sign sign_of(const Node& node, std::string_view name) const {
    const Sign first = signs_[node.inputs[0]];
    if (!at::isFloatingType(graph_.type(node.result()).dtype) || node.is("view")) return Sign::kAny;
    if (node.is_view || name == "to" || name == "mean" || name == "sum" || name == "sqrt") return first;

    if (name == "clamp_min" || (name == "clamp" && node.arguments[2].isNone()))
      return std::max(first, operand(node, 1));
    if (name == "add" && number(node, 2) == 1 && std::min(first, operand(node, 1)) != Sign::kAny)
      return std::max(first, operand(node, 1));
    const bool is_square = name == "square" || (name == "pow" && number(node, 1) == 2) ||
                           (name == "mul" && node.inputs.size() == 2 && node.inputs[0] == node.inputs[1]);
    return is_square || name == "abs" || name == "var" ? Sign::kNonNegative : Sign::kAny;
  }

  bool is_total(const Node& node, std::string_view name) const {
    static const auto& everywhere = *new absl::flat_hash_set<std::string_view>{"abs",
                                                                               "add",
                                                                               "addmm",
                                                                               "baddbmm",
                                                                               "bmm",
                                                                               "cat",
                                                                               "clamp",
                                                                               "clamp_min",
                                                                               "clone",
                                                                               "contiguous",
                                                                               "cos",
                                                                               "cross_entropy_loss",
                                                                               "dropout",
                                                                               "flatten",
                                                                               "gelu",
                                                                               "index",
                                                                               "index_select",
                                                                               "leaky_relu",
                                                                               "linear",
                                                                               "log_softmax",
                                                                               "masked_fill",
                                                                               "matmul",
                                                                               "mean",
                                                                               "mm",
                                                                               "mul",
                                                                               "neg",
                                                                               "nll_loss_nd",
                                                                               "relu",
                                                                               "repeat_interleave",
                                                                               "reshape",
                                                                               "rsub",
                                                                               "scaled_dot_product_attention",
                                                                               "sigmoid",
                                                                               "silu",
                                                                               "sin",
                                                                               "softmax",
                                                                               "softplus",
                                                                               "square",
                                                                               "stack",
                                                                               "sub",
                                                                               "sum",
                                                                               "tanh",
                                                                               "to",
                                                                               "type_as",
                                                                               "var",
                                                                               "where"};
    if (node.is_view || everywhere.contains(name)) return true;
    if (name == "layer_norm" || name == "rms_norm")
      return number(node, name == "rms_norm" ? 3 : 4).value_or(1) >= kLeast;
    if (name == "div") {
      const std::optional<int> divisor = node.input_for(1);
      return !divisor || graph_.values[node.inputs[*divisor]].source != Value::Source::kNode ||
             operand(node, 1) == Sign::kPositive;
    }
    const std::optional<double> exponent = name == "pow" ? number(node, 1) : std::nullopt;
    if (exponent == 2 || exponent == 3) return true;
    return (name == "sqrt" || name == "rsqrt" || name == "log" || exponent == 0.5 || exponent == -0.5) &&
           operand(node, 0) == Sign::kPositive;
  }

  const Graph& graph_;
  std::vector<Sign> signs_;  // The vector is indexed by value.
};

}  // namespace

std::vector<bool> find_total_nodes(const Graph& graph) {
  Domains domains(graph);
  std::vector<bool> is_total;
  is_total.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) is_total.push_back(domains.visit(node));
  return is_total;
}

}  // namespace pipewright
