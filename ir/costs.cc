#include "ir/costs.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "ir/kernel.h"
#include "ir/operators.h"

namespace pipewright {
namespace {

constexpr double kFlopsPerSecond = 60e9;
constexpr double kBytesPerSecond = 12e9;
constexpr double kLinkBytesPerSecond = 3e9;
constexpr double kCachedElementsPerSecond = 20e9;
constexpr double kDispatchSeconds = 3e-6;

double number(int64_t count) { return static_cast<double>(count); }

bool returns_tensor(const Node& node) { return node.op != nullptr && !node.is_check() && node.outputs[0] != kNoValue; }

double flops_of(const Graph& graph, const Node& node) {
  return returns_tensor(node) && node.op->definition->flops != nullptr ? node.op->definition->flops({graph, node}) : 0;
}

// Returns the bytes that a plain copy would move in the same time.
double traffic(const Graph& graph, const Node& node, std::span<const ValueId> inputs, bool fused) {
  if (node.is_view || node.op == nullptr) return 0;
  double bytes = 0;
  for (const ValueId output : node.outputs) bytes += output == kNoValue ? 0 : number(graph.type(output).bytes());
  for (const ValueId input : inputs) bytes += number(graph.type(input).bytes());
  const auto rule = node.op->definition->traffic;
  return returns_tensor(node) && rule != nullptr ? rule({graph, node}, bytes, fused) : bytes;
}

bool has_backward(const Graph& graph, const Node& node) {
  return node.grad_mode && std::ranges::any_of(node.outputs, [&](ValueId output) {
           return output != kNoValue && graph.type(output).requires_grad;
         });
}

Times times_of(const Graph& graph, const Node& node, std::span<const ValueId> inputs, bool fused) {
  const double flops = flops_of(graph, node);
  const double seconds =
      kDispatchSeconds + flops / kFlopsPerSecond + traffic(graph, node, inputs, fused) / kBytesPerSecond;
  if (!has_backward(graph, node)) return {seconds};
  if (flops == 0) return {seconds, seconds};

  // The backward of a matrix product is one more matmul for each factor that needs a gradient.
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

double computed_transfer_seconds(int64_t bytes) { return kDispatchSeconds + number(bytes) / kLinkBytesPerSecond; }

Times computed_times_of_rows(const Graph& graph, std::span<const ValueId> inputs, std::span<const ValueId> outputs,
                             size_t forward, size_t backward) {
  double bytes = 0;
  for (const std::span<const ValueId> values : {inputs, outputs}) {
    for (const ValueId value : values) bytes += number(graph.type(value).bytes());
  }
  const TensorType& result = graph.type(outputs.back());
  const auto seconds = [&](size_t instructions) {
    return kDispatchSeconds + bytes / kBytesPerSecond +
           static_cast<double>(instructions) * number(result.numel()) / kCachedElementsPerSecond;
  };
  return {seconds(forward), result.requires_grad ? seconds(backward) : 0};
}

std::vector<Cost> computed_costs(const Graph& graph, std::span<const Node* const> nodes) {
  std::vector<Cost> costs;
  for (const Node* node : nodes) costs.push_back(computed_cost(graph, *node));
  return costs;
}

Cost computed_cost(const Graph& graph, const Node& node) {
  if (node.kernel) return {node.kernel->seconds, {.outputs = {0}}};
  Cost cost{times_of(graph, node, node.inputs, false)};
  for (int i = 0; i < std::ssize(node.outputs) && has_backward(graph, node); ++i) cost.kept.outputs.push_back(i);
  return cost;
}

}  // namespace pipewright
