// An executable is a graph cut into stages. It says what each stage runs, and what crosses between them.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "engine/runtime/interpreter.h"
#include "ir/graph.h"
#include "partitioner/placement.h"
#include "scheduler/schedule.h"

namespace pipewright {

// A crossing lists the values that go along a link, in order. A value goes straight to each stage that needs it.
struct Crossing {
  std::vector<ValueId> values;
  std::vector<ValueId> gradients;  // These are the values whose gradients come back.
};

struct StageCode {
  std::vector<Instruction> instructions;
  // These parameters get a gradient on this stage. Each is listed once.
  std::vector<int> trained;

  // These are the parameters that the stage loads, in the order of their first use.
  struct Weight {
    int parameter;
    at::ScalarType dtype;
    size_t last_use;  // This is past the last instruction if the weight is also sent or returned.
  };
  std::vector<Weight> weights;
  // Each region lists the nodes that run again; see regions.h. A checkpoint is a value that some regions start from.
  std::vector<std::vector<const Node*>> regions;
  absl::flat_hash_map<ValueId, std::vector<int>> checkpoints;
};

struct Executable {
  // Returns the stage that hands in a result. The first stage hands in a known value.
  int owner_of(ValueId value) const { return std::max(stage_of[value], 0); }

  std::shared_ptr<const Graph> graph;
  std::vector<int> stage_of;     // This is indexed by value. A known value has -1, because every stage has it.
  std::vector<bool> is_dropped;  // This is indexed by value.
  std::vector<StageCode> stages;
  std::map<Link, Crossing> crossings;
};

using Graphs = std::vector<std::shared_ptr<const Graph>>;
using Executables = std::vector<std::shared_ptr<const Executable>>;

// Cuts each of the graphs, which have been through the passes, into stages. They get the same owner for each buffer.
Executables make_executables(const Graphs& graphs, const Placement& placement);

// Returns the stage that `node` runs on. `stage_of` has the stages of its inputs, but -1 for parameters that nothing
// has used yet. The call fills in those stages and the stages of the outputs.
int place_node(const Graph& graph, const Node& node, const Placement& placement, std::vector<int>& stage_of);
// Does the same as place_node for a value that is wanted as a result.
int place_result(const Graph& graph, ValueId value, const Placement& placement, std::vector<int>& stage_of);

}  // namespace pipewright
