#include "passes/liveness.h"

#include <algorithm>
#include <ranges>
#include <vector>

#include "ir/builder.h"

namespace pipewright {
namespace {

template <class Predicate>
bool any_output(const Node& node, Predicate predicate) {
  return std::ranges::any_of(node.outputs, [&](ValueId output) { return output != kNoValue && predicate(output); });
}

}  // namespace

void for_each_live_node(const Graph& graph, absl::FunctionRef<void(int)> visit) {
  std::vector<bool> needed(graph.values.size());
  for (const ValueId value : graph.results()) needed[value] = true;
  for (int index = static_cast<int>(graph.nodes.size()) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    const auto is_live = [&] {
      return node.is_check() || any_output(node, [&](ValueId v) -> bool { return needed[v]; });
    };
    if (!is_live()) continue;
    visit(index);
    // An earlier node may have taken over its outputs.
    if (!is_live()) continue;
    for (const ValueId input : node.inputs) needed[input] = true;
  }
}

void eliminate_dead_code(Graph& graph) {
  std::vector<bool> live(graph.nodes.size());
  for_each_live_node(graph, [&](int index) { live[index] = true; });
  GraphBuilder builder(graph);
  for (size_t index = 0; Node& node : builder.take_nodes()) {
    if (live[index++]) builder.append(std::move(node));
  }
}

void mark_gradients(Graph& graph) {
  for (Value& value : graph.values) value.has_gradient = false;
  for (const ValueId root : graph.roots) graph.values[root].has_gradient = true;
  const auto reach = [&](ValueId value) { graph.values[value].has_gradient = graph.type(value).requires_grad; };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (!any_output(node, [&](ValueId output) { return graph.values[output].has_gradient; })) continue;
    if (node.function) {
      std::ranges::for_each(node.function->differentiable_inputs(node), reach);
    } else if (node.grad_mode) {
      std::ranges::for_each(node.inputs, reach);
    } else {
      // Autograd does not see a write without gradients, so the memory's gradient passes through it.
      for (const Node::Write& write : node.writes) reach(node.inputs[write.input]);
    }
  }
}

}  // namespace pipewright
