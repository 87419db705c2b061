#include "passes/split_flow.h"

#include <algorithm>

namespace pipewright {

SplitFlow::SplitFlow(const Graph& graph, int ranks) : graph_(graph), ranks_(ranks) {
  for (const Value& value : graph.values) states_.push_back({.is_weight = value.source == Value::Source::kParameter});
}

std::optional<Split> SplitFlow::by_tokens(ValueId value) const {
  const at::DimVector& sizes = graph_.type(value).sizes;
  for (int axis = 0; axis + 1 < std::ssize(sizes); ++axis) {
    if (sizes[axis] > 0 && sizes[axis] % ranks_ == 0) return Split{axis, {sizes[axis]}};
  }
  return std::nullopt;
}

std::optional<Division> SplitFlow::choose(const Node& node) const {
  // The sum can wait until the tokens have their axes back.
  if (is_reshape(graph_, node) && states_[node.inputs[0]].is_partial) {
    return Division{
        .inputs = std::vector<std::optional<Split>>(node.inputs.size()), .outputs = {std::nullopt}, .is_partial = true};
  }
  // A split of the last axis comes last, because the next norm would have to gather it.
  enum Preference : uint8_t { kWeight, kTokens, kPartial, kFeatures };
  struct Candidate {
    Preference preference;
    int64_t bytes;
    int input;
    Split split;
  };
  std::vector<Candidate> candidates;
  for (int input = 0; input < std::ssize(node.inputs); ++input) {
    const State& state = states_[node.inputs[input]];
    const TensorType& type = graph_.type(node.inputs[input]);
    const std::optional<Split> split = state.is_partial ? by_tokens(node.inputs[input]) : state.split;
    if (!split) continue;
    const Preference preference = state.is_partial                           ? kPartial
                                  : state.is_weight                          ? kWeight
                                  : split->axis + 1 < std::ssize(type.sizes) ? kTokens
                                                                             : kFeatures;
    candidates.push_back({preference, type.bytes(), input, *split});
  }
  std::ranges::stable_sort(candidates, {}, [](const Candidate& one) { return std::pair(one.preference, -one.bytes); });
  for (const Candidate& candidate : candidates) {
    if (auto division = divide(graph_, node, candidate.input, candidate.split, ranks_)) return division;
  }
  return std::nullopt;
}

void SplitFlow::pass(const Node& node, const std::optional<Division>& division) {
  const bool is_weight = std::ranges::all_of(node.inputs, [&](ValueId input) { return states_[input].is_weight; });
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] == kNoValue) continue;
    states_[node.outputs[i]] = {division ? division->outputs[i] : std::nullopt, division && division->is_partial,
                                is_weight};
  }
}

}  // namespace pipewright
