#include "engine/rewrite/passes.h"

#include <algorithm>
#include <ranges>

namespace pipewright {
namespace {

bool any_output(const Node& node, const std::vector<bool>& marked) {
  return std::ranges::any_of(node.outputs, [&](ValueId output) { return output != kNoValue && marked[output]; });
}

// The parameter that `value` is the transpose of.
std::optional<ValueId> transposed_parameter(const Graph& graph, ValueId value) {
  const Node* node = graph.producer(value);
  if (node == nullptr || !node->grad_mode ||
      !(node->is("t") || node->is("transpose") || node->is("numpy_T") || node->is("mT"))) {
    return std::nullopt;
  }
  const Value& input = graph.values[node->inputs[0]];
  const bool swaps_axes = !node->is("transpose") || (node->arguments[1].toInt() - node->arguments[2].toInt()) % 2 != 0;
  if (input.source != Value::Source::kParameter || input.type.sizes.size() != 2 || !swaps_axes) return std::nullopt;
  return node->inputs[0];
}

}  // namespace

void fold_transposed_weights(Graph& graph) {
  const OperatorInfo& linear = OperatorInfo::named("aten::linear");
  for (Node& node : graph.nodes) {
    const bool plain = (node.is("matmul") || node.is("mm")) && node.inputs.size() == 2;
    if (!plain && !is_product_with_bias(graph, node)) continue;
    const ValueId input = node.inputs.end()[-2];
    const std::optional<ValueId> weight = transposed_parameter(graph, node.inputs.back());
    if (!weight || graph.type(input).strides.empty()) continue;
    node.op = &linear;
    node.inputs = plain ? ValueIds{input, *weight} : ValueIds{input, *weight, node.inputs[0]};
    node.arguments.assign(3, {});
    node.signature = Digest(node.signature).add(linear.digest).value();
  }
}

bool is_product_with_bias(const Graph& graph, const Node& node) {
  if (!node.is("addmm") || node.arguments.size() != 5) return false;
  const auto is_one = [&](int argument) { return node.arguments[argument].toScalar().equal(1); };
  return is_one(3) && is_one(4) &&
         graph.type(node.inputs[0]).sizes == at::DimVector{graph.type(node.outputs[0]).sizes[1]};
}

std::vector<int> live_nodes(const Graph& graph) {
  std::vector<bool> needed(graph.values.size());
  for (const ValueId value : graph.results()) needed[value] = true;
  std::vector<int> live;
  for (int i = static_cast<int>(graph.nodes.size()) - 1; i >= 0; --i) {
    const Node& node = graph.nodes[i];
    if (!node.is_check() && !any_output(node, needed)) continue;
    live.push_back(i);
    for (const ValueId input : node.inputs) needed[input] = true;
  }
  std::ranges::reverse(live);
  return live;
}

std::vector<bool> reached_by_gradient(const Graph& graph) {
  std::vector<bool> reached(graph.values.size());
  for (const ValueId root : graph.roots) reached[root] = true;
  const auto reach = [&](ValueId value) { reached[value] = graph.type(value).requires_grad; };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (!any_output(node, reached)) continue;
    if (node.function) {
      std::ranges::for_each(std::span(node.inputs).subspan(node.outputs.size(), node.function->input_gradients.size()),
                            reach);
    } else if (node.grad_mode) {
      std::ranges::for_each(node.inputs, reach);
    } else {
      // Autograd does not see a write without gradients, so the memory's gradient passes through it.
      for (const Node::Write& write : node.writes) reach(node.inputs[write.input]);
    }
  }
  return reached;
}

}  // namespace pipewright
