#include "tracer/costs.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_map.h>

#include <algorithm>

namespace pipewright {
namespace {

constexpr double kFlopsPerSecond = 60e9;
constexpr double kBytesPerSecond = 12e9;
constexpr double kDispatchSeconds = 3e-6;

double number(int64_t count) { return static_cast<double>(count); }

double product_flops(const Graph& graph, const Node& node) {
  if (node.op == nullptr || node.is_check() || node.outputs[0] == kNoValue) return 0;
  const auto input = [&](int i) -> const TensorType& { return graph.type(node.inputs[i]); };
  const double outputs = number(graph.type(node.outputs[0]).numel());
  const std::string& name = node.op->builtin;
  if (name == "linear" || name == "matmul" || name == "mm" || name == "bmm")
    return 2 * outputs * number(input(0).sizes.back());
  if (name == "addmm" || name == "baddbmm") return 2 * outputs * number(input(1).sizes.back());
  if (name.starts_with("conv") && node.inputs.size() > 1) {
    const double filter = number(input(1).numel()) / number(std::max<int64_t>(input(1).sizes[0], 1));
    return 2 * filter * (name.starts_with("conv_transpose") ? number(input(0).numel()) : outputs);
  }
  if (name == "scaled_dot_product_attention") return 4 * outputs * number(input(1).sizes.end()[-2]);
  if (name == "lstm" || name == "gru" || name.starts_with("rnn_")) {
    double weights = 0;
    for (size_t i = 1; i < node.inputs.size(); ++i) {
      if (graph.type(node.inputs[i]).sizes.size() == 2) weights += number(graph.type(node.inputs[i]).numel());
    }
    return 2 * weights * number(input(0).numel()) / number(std::max<int64_t>(input(0).sizes.back(), 1));
  }
  return 0;
}

int64_t output_bytes(const Graph& graph, const Node& node) {
  int64_t bytes = 0;
  for (const ValueId output : node.outputs) bytes += output == kNoValue ? 0 : graph.type(output).bytes();
  return bytes;
}

// The attention weights, which its unfused form writes out under dropout.
int64_t score_bytes(const Graph& graph, const Node& node) {
  if (!node.is("scaled_dot_product_attention")) return 0;
  const TensorType& query = graph.type(node.inputs[0]);
  return query.bytes() / std::max<int64_t>(query.sizes.back(), 1) * graph.type(node.inputs[1]).sizes.end()[-2];
}

// The bytes that a plain copy would move in the same time.
double traffic(const Graph& graph, const Node& node, std::span<const ValueId> inputs, bool fused) {
  static const auto& passes = *new absl::flat_hash_map<std::string_view, double>{
      {"dropout", 6},   {"gelu", 3}, {"tanh", 2}, {"softmax", 2}, {"log_softmax", 2}, {"cross_entropy_loss", 4},
      {"batch_norm", 2}};
  if (node.is_view || node.op == nullptr) return 0;
  int64_t bytes = output_bytes(graph, node);
  if (node.is("embedding")) return 2 * number(bytes);
  for (const ValueId input : inputs) bytes += graph.type(input).bytes();
  if (fused) return number(bytes) + 4 * number(score_bytes(graph, node));
  const double score_passes = node.is("scaled_dot_product_attention") && node.arguments[4].toDouble() > 0 ? 20 : 4;
  const auto found = passes.find(node.op->builtin);
  return number(bytes) * (found == passes.end() ? 1 : found->second) + score_passes * number(score_bytes(graph, node));
}

bool has_backward(const Graph& graph, const Node& node) {
  return node.grad_mode && std::ranges::any_of(node.outputs, [&](ValueId output) {
           return output != kNoValue && graph.type(output).requires_grad;
         });
}

Times times_of(const Graph& graph, const Node& node, std::span<const ValueId> inputs, bool fused) {
  const double flops = product_flops(graph, node);
  const double seconds =
      kDispatchSeconds + flops / kFlopsPerSecond + traffic(graph, node, inputs, fused) / kBytesPerSecond;
  if (!has_backward(graph, node)) return {seconds};
  if (flops == 0) return {seconds, seconds};

  // A product's backward is one more product for each factor that needs a gradient.
  const auto needs_gradient = [&](bool parameter) {
    return std::ranges::any_of(inputs, [&](ValueId input) {
      const Value& value = graph.values[input];
      return value.type.requires_grad && (value.source == Value::Source::kParameter) == parameter;
    });
  };
  if (!needs_gradient(true)) return {seconds, 2 * seconds};
  return {seconds, needs_gradient(false) ? seconds : 0, seconds};
}

}  // namespace

Times computed_times(const Graph& graph, const Node& node, std::span<const ValueId> inputs) {
  return times_of(graph, node, inputs, true);
}

std::vector<Cost> computed_costs(const Graph& graph, std::span<const Node* const> nodes) {
  std::vector<Cost> costs;
  for (const Node* node : nodes) costs.push_back(computed_cost(graph, *node));
  return costs;
}

Cost computed_cost(const Graph& graph, const Node& node) {
  Cost cost{times_of(graph, node, node.inputs, false)};
  for (int i = 0; i < std::ssize(node.outputs) && has_backward(graph, node); ++i) cost.kept.outputs.push_back(i);
  return cost;
}

}  // namespace pipewright
