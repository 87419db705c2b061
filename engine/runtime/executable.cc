#include "engine/runtime/executable.h"

#include <absl/container/flat_hash_set.h>
#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <ranges>

#include "engine/runtime/regions.h"

namespace pipewright {
namespace {

using Owners = std::map<int, int>;  // This maps each buffer, or each group of hooks, to the stage that owns it.

ParameterUse use_of(const Value& value) { return {value.index, value.ordinal}; }

int place_inputs(const Graph& graph, std::span<const ValueId> inputs, const Placement& placement,
                 std::vector<int>& stage_of) {
  absl::InlinedVector<int, 4> stages;
  absl::InlinedVector<ParameterUse, 4> uses;
  for (const ValueId input : inputs) {
    if (stage_of[input] >= 0) {
      stages.push_back(stage_of[input]);
    } else if (graph.values[input].source == Value::Source::kParameter) {
      uses.push_back(use_of(graph.values[input]));
    }
  }
  const int stage = placement.assign(stages, uses);
  for (const ValueId input : inputs) {
    const Value& value = graph.values[input];
    if (stage_of[input] < 0 && value.source == Value::Source::kParameter)
      stage_of[input] = placement.source_of(use_of(value), stage);
  }
  return stage;
}

// Returns whether a buffer is written on a later stage than its owner, or a hook has come later than the rest of its
// group. Those then move there.
bool assign_stages(Executable& executable, const Placement& placement, Owners& owners, Owners& hook_groups) {
  const Graph& graph = *executable.graph;
  executable.stage_of.assign(graph.values.size(), -1);
  for (size_t i = 0; i < graph.values.size(); ++i) {
    if (graph.values[i].source == Value::Source::kState) executable.stage_of[i] = owners[graph.values[i].index];
  }
  executable.stages.assign(placement.stages(), {});
  bool moved = false;
  for (const Node& node : graph.nodes) {
    int stage = place_node(graph, node, placement, executable.stage_of);
    if (node.function && node.function->hook) {
      int& of_group = hook_groups.try_emplace(node.function->hook->group, stage).first->second;
      moved |= stage > of_group;
      stage = of_group = std::max(stage, of_group);
      for (const ValueId output : node.outputs) executable.stage_of[output] = stage;
    }
    executable.stages[stage].instructions.push_back({&node});
  }
  for (const ValueId result : graph.results()) place_result(graph, result, placement, executable.stage_of);

  for (const auto& [buffer, value] : graph.states) {
    moved |= executable.stage_of[value] > owners[buffer];
    owners[buffer] = std::max(owners[buffer], executable.stage_of[value]);
  }
  return moved;
}

void find_crossings(Executable& executable) {
  for (int stage = 0; stage < std::ssize(executable.stages); ++stage) {
    absl::flat_hash_set<ValueId> received;
    for (const Instruction& instruction : executable.stages[stage].instructions) {
      for (const ValueId input : instruction.node->inputs) {
        const int from = executable.stage_of[input];
        if (from < 0 || from == stage || !received.insert(input).second) continue;
        Crossing& crossing = executable.crossings[{from, stage}];
        crossing.values.push_back(input);
        if (executable.graph->values[input].has_gradient) crossing.gradients.push_back(input);
      }
    }
  }
}

void find_last_uses(Executable& executable, int stage) {
  absl::flat_hash_set<ValueId> needed;
  for (const ValueId result : executable.graph->results()) {
    if (executable.stage_of[result] == stage) needed.insert(result);
  }
  for (const auto& [link, crossing] : executable.crossings) {
    if (link.from == stage) needed.insert(crossing.values.begin(), crossing.values.end());
  }
  for (Instruction& instruction : std::views::reverse(executable.stages[stage].instructions)) {
    for (const ValueIds* values : {&instruction.node->outputs, &instruction.node->inputs}) {
      for (const ValueId value : *values) {
        if (value != kNoValue && needed.insert(value).second) instruction.last_uses.push_back(value);
      }
    }
  }
}

void find_direct_inputs(Executable& executable, int stage) {
  for (Instruction& instruction : executable.stages[stage].instructions) {
    for (size_t i = 0; instruction.node->kernel && i < instruction.node->inputs.size(); ++i) {
      const ValueId input = instruction.node->inputs[i];
      // A parameter that travels here has its bucket on another rank.
      instruction.direct[i] = executable.graph->values[input].source == Value::Source::kParameter &&
                              executable.graph->values[input].has_gradient && executable.stage_of[input] == stage;
    }
  }
}

void find_trained(Executable& executable) {
  absl::flat_hash_set<std::pair<int, int>> seen;
  for (size_t i = 0; i < executable.graph->values.size(); ++i) {
    const Value& value = executable.graph->values[i];
    if (value.source != Value::Source::kParameter || !value.has_gradient) continue;
    if (seen.insert({executable.stage_of[i], value.index}).second)
      executable.stages[executable.stage_of[i]].trained.push_back(value.index);
  }
}

void find_weights(Executable& executable, int stage) {
  const Graph& graph = *executable.graph;
  StageCode& code = executable.stages[stage];
  absl::flat_hash_map<std::pair<int, at::ScalarType>, size_t> places;
  const auto use = [&](ValueId id, size_t when) {
    const Value& value = graph.values[id];
    if (value.source != Value::Source::kParameter || executable.stage_of[id] != stage) return;
    const auto [place, is_new] = places.try_emplace({value.index, value.type.dtype}, code.weights.size());
    if (is_new) code.weights.push_back({value.index, value.type.dtype});
    code.weights[place->second].last_use = when;
  };
  for (size_t i = 0; i < code.instructions.size(); ++i) {
    for (const ValueId input : code.instructions[i].node->inputs) use(input, i);
  }
  for (const ValueId result : graph.results()) use(result, code.instructions.size());
  for (const auto& [link, crossing] : executable.crossings) {
    for (const ValueId value : crossing.values) use(value, code.instructions.size());
  }
}

void add_regions(Executable& executable, int stage, const Regions& regions) {
  const Graph& graph = *executable.graph;
  StageCode& code = executable.stages[stage];
  std::map<int, int> places;
  const auto region_of = [&](const Instruction& instruction) {
    return regions.of_node[instruction.node - graph.nodes.data()];
  };
  for (const Instruction& instruction : code.instructions) {
    const Node& node = *instruction.node;
    if (!regions.runs_again(node)) continue;
    const int place = places.try_emplace(region_of(instruction), places.size()).first->second;
    code.regions.resize(places.size());
    code.regions[place].push_back(&node);
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) executable.is_dropped[output] = regions.is_dropped[output];
    }
    for (const ValueId input : node.inputs) {
      if (!regions.is_dropped[input]) code.checkpoints[input].push_back(place);
    }
  }
  for (Instruction& instruction : code.instructions) {
    if (places.contains(region_of(instruction))) instruction.region = places[region_of(instruction)];
  }
}

void find_regions(Executable& executable, const Placement& placement) {
  std::vector<ValueId> sent;
  for (const auto& [link, crossing] : executable.crossings)
    sent.insert(sent.end(), crossing.values.begin(), crossing.values.end());
  executable.is_dropped.resize(executable.graph->values.size());
  std::map<Keeps, Regions> found;
  for (int stage = 0; stage < placement.stages(); ++stage) {
    const Keeps keeps = placement.keeps(stage);
    add_regions(executable, stage, found.try_emplace(keeps, *executable.graph, keeps, sent).first->second);
  }
}

}  // namespace

Executables make_executables(const Graphs& graphs, const Placement& placement) {
  std::vector<Executable> executables;
  for (const auto& graph : graphs) executables.push_back({graph});
  Owners owners;
  std::vector<Owners> hook_groups(executables.size());
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t i = 0; i < executables.size(); ++i)
      moved |= assign_stages(executables[i], placement, owners, hook_groups[i]);
  }
  Executables result;
  for (Executable& executable : executables) {
    find_crossings(executable);
    find_trained(executable);
    find_regions(executable, placement);
    for (int stage = 0; stage < placement.stages(); ++stage) {
      find_last_uses(executable, stage);
      find_direct_inputs(executable, stage);
      find_weights(executable, stage);
    }
    result.push_back(std::make_shared<const Executable>(std::move(executable)));
  }
  return result;
}

int place_node(const Graph& graph, const Node& node, const Placement& placement, std::vector<int>& stage_of) {
  const int stage = place_inputs(graph, node.inputs, placement, stage_of);
  for (const ValueId output : node.outputs) {
    if (output != kNoValue) stage_of[output] = stage;
  }
  return stage;
}

int place_result(const Graph& graph, ValueId value, const Placement& placement, std::vector<int>& stage_of) {
  return place_inputs(graph, {&value, 1}, placement, stage_of);
}

}  // namespace pipewright
