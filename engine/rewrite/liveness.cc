#include "engine/rewrite/liveness.h"

#include <algorithm>
#include <ranges>

namespace pipewright {
namespace {

bool any_output(const Node& node, const std::vector<bool>& marked) {
  return std::ranges::any_of(node.outputs, [&](ValueId output) { return output != kNoValue && marked[output]; });
}

}  // namespace

std::vector<int> live_nodes(const Graph& graph, absl::FunctionRef<void(int)> visit) {
  std::vector<bool> needed(graph.values.size());
  for (const ValueId value : graph.results()) needed[value] = true;
  std::vector<int> live;
  for (int i = static_cast<int>(graph.nodes.size()) - 1; i >= 0; --i) {
    const Node& node = graph.nodes[i];
    if (!node.is_check() && !any_output(node, needed)) continue;
    visit(i);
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
