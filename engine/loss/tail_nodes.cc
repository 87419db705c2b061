#include "engine/loss/tail_nodes.h"

#include <algorithm>
#include <ranges>

namespace pipewright {
namespace {

bool can_join(const Spread& spread) { return !spread.has_rows() || spread.order != Spread::Order::kRouted; }

}  // namespace

bool makes_any(const Node& node, const TailNodes::Values& values) {
  return std::ranges::any_of(node.outputs, [&](ValueId output) { return values.contains(output); });
}

TailNodes::TailNodes(const Recording& recording, const RowAnalysis& analysis, bool is_whole) : wanted{recording.loss} {
  for (const auto& [function, input] : analysis.injections) {
    injections.push_back(
        {function->function->differentiable_inputs(*function)[input], function->function->input_gradients[input]});
    wanted.insert({injections.back().value, injections.back().gradient});
  }
  for (const Node* node : std::views::reverse(analysis.nodes)) {
    // Routed rows cannot be joined, so the tail routes them again.
    const bool routes = !is_whole && std::ranges::any_of(node->outputs, [&](ValueId output) {
      return wanted.contains(output) && !can_join(analysis.values[output].spread);
    });
    if (!makes_any(*node, wanted) || !(analysis.tail.contains(node) || routes)) continue;
    nodes.push_back(node);
    wanted.insert(node->inputs.begin(), node->inputs.end());
    const RowAnalysis::Facts& facts = analysis.values[node->result()];
    if (facts.spread.is_mixed()) mixing = facts.cause;
    if (routes && !mixing) mixing = analysis.values[recording.loss].cause;
  }
  std::ranges::reverse(nodes);
  if (analysis.values[recording.loss].spread.is_mixed()) mixing = analysis.values[recording.loss].cause;
}

std::optional<Cause> find_layer(const Recording& recording, const RowAnalysis& analysis, const TailNodes& selection) {
  const Graph& graph = recording.graph;
  for (const Node* node : selection.nodes) {
    const auto has_rows = [&](ValueId input) {
      return analysis.values[input].spread.has_rows() || analysis.values[input].spread.is_mixed();
    };
    const auto is_matrix = [&](ValueId input) { return is_weight_matrix(recording, analysis, input); };
    const auto is_state = [&](ValueId input) { return graph.values[input].source == Value::Source::kState; };
    if ((std::ranges::any_of(node->inputs, has_rows) && std::ranges::any_of(node->inputs, is_matrix)) ||
        std::ranges::any_of(node->inputs, is_state) || node->spans_replicas) {
      const Cause& cause = analysis.values[node->result()].cause;
      return analysis.tail.contains(node) ? cause : selection.mixing;
    }
  }
  return std::nullopt;
}

std::optional<Cause> find_mixing_inside(const Recording& recording, const RowAnalysis& analysis) {
  return find_layer(recording, analysis, TailNodes(recording, analysis, /*is_whole=*/false));
}

}  // namespace pipewright
