#include "engine/execution/program.h"

#include <absl/container/flat_hash_set.h>
#include <absl/container/inlined_vector.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <ranges>

#include "engine/rewrite/liveness.h"
#include "engine/transport/job.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

using Owners = std::map<int, int>;  // the stage of each buffer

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

// Returns whether a buffer is written on a later stage than its owner, which then moves there.
bool assign_stages(Program& program, const Placement& placement, Owners& owners) {
  const Graph& graph = program.graph;
  program.stage_of.assign(graph.values.size(), -1);
  for (size_t i = 0; i < graph.values.size(); ++i) {
    if (graph.values[i].source == Value::Source::kState) program.stage_of[i] = owners[graph.values[i].index];
  }
  program.stages.assign(placement.stages(), {});
  for (const int index : program.live) {
    const Node& node = graph.nodes[index];
    program.stages[place_node(graph, node, placement, program.stage_of)].instructions.push_back({&node});
  }
  for (const ValueId result : graph.results()) place_result(graph, result, placement, program.stage_of);

  bool moved = false;
  for (const auto& [buffer, value] : graph.states) {
    moved |= program.stage_of[value] > owners[buffer];
    owners[buffer] = std::max(owners[buffer], program.stage_of[value]);
  }
  return moved;
}

void find_crossings(Program& program) {
  program.crossings.clear();
  for (int stage = 0; stage < std::ssize(program.stages); ++stage) {
    absl::flat_hash_set<ValueId> received;
    for (const Instruction& instruction : program.stages[stage].instructions) {
      for (const ValueId input : instruction.node->inputs) {
        const int from = program.stage_of[input];
        if (from < 0 || from == stage || !received.insert(input).second) continue;
        Crossing& crossing = program.crossings[{from, stage}];
        crossing.values.push_back(input);
        if (program.has_gradient[input]) crossing.gradients.push_back(input);
      }
    }
  }
}

void find_last_uses(Program& program, int stage) {
  absl::flat_hash_set<ValueId> needed;
  for (const ValueId result : program.graph.results()) {
    if (program.stage_of[result] == stage) needed.insert(result);
  }
  for (const auto& [link, crossing] : program.crossings) {
    if (link.from == stage) needed.insert(crossing.values.begin(), crossing.values.end());
  }
  for (Instruction& instruction : std::views::reverse(program.stages[stage].instructions)) {
    for (const ValueIds* values : {&instruction.node->outputs, &instruction.node->inputs}) {
      for (const ValueId value : *values) {
        if (value != kNoValue && needed.insert(value).second) instruction.last_uses.push_back(value);
      }
    }
  }
}

void find_direct_inputs(Program& program, int stage) {
  for (Instruction& instruction : program.stages[stage].instructions) {
    instruction.kernel = program.kernel_of(*instruction.node);
    for (size_t i = 0; instruction.kernel != nullptr && i < instruction.node->inputs.size(); ++i) {
      const ValueId input = instruction.node->inputs[i];
      // A parameter that travels here has its bucket on another rank.
      instruction.direct[i] = program.graph.values[input].source == Value::Source::kParameter &&
                              program.has_gradient[input] && program.stage_of[input] == stage;
    }
  }
}

void find_trained(Program& program) {
  absl::flat_hash_set<std::pair<int, int>> seen;
  for (size_t i = 0; i < program.graph.values.size(); ++i) {
    const Value& value = program.graph.values[i];
    if (value.source != Value::Source::kParameter || !program.has_gradient[i]) continue;
    if (seen.insert({program.stage_of[i], value.index}).second)
      program.stages[program.stage_of[i]].trained.push_back(value.index);
  }
}

}  // namespace

Program::Program(Graph recorded, std::span<const NamedRule> rules, bool may_draw)
    : graph(std::move(recorded)),
      has_gradient(reached_by_gradient(graph)),
      kernels(rewrite(graph, rules, may_draw)),
      live(live_nodes(graph)) {}

const Kernel* Program::kernel_of(const Node& node) const {
  const auto found = kernels.find(&node);
  return found == kernels.end() ? nullptr : &found->second;
}

void place(std::span<Program* const> programs, const Placement& placement) {
  Owners owners;
  for (bool moved = true; moved;) {
    moved = false;
    for (Program* program : programs) moved |= assign_stages(*program, placement, owners);
  }
  for (Program* program : programs) {
    find_crossings(*program);
    find_trained(*program);
    for (int stage = 0; stage < placement.stages(); ++stage) {
      find_last_uses(*program, stage);
      find_direct_inputs(*program, stage);
    }
  }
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

void rethrow_with_place(const Graph& graph, const Node& node, const ModelTensors& model) {
  throw Error(absl::StrCat(node.name(), ", ", model.describe_place(graph.anchor(node)), ": ",
                           message_of(std::current_exception())));
}

}  // namespace pipewright
