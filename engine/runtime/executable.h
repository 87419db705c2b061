// A graph cut into stages: what each stage runs, and what crosses between them.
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

// What goes along a link, in this order. A value goes straight to each stage that needs it.
struct Crossing {
  std::vector<ValueId> values;
  std::vector<ValueId> gradients;  // those of the values whose gradient comes back
};

struct StageCode {
  std::vector<Instruction> instructions;
  // The parameters that get a gradient here, once each.
  std::vector<int> trained;
};

struct Executable {
  // Returns the stage that hands in a result. That is the first for a known one.
  int owner_of(ValueId value) const { return std::max(stage_of[value], 0); }

  std::shared_ptr<const Graph> graph;
  std::vector<int> stage_of;  // This is indexed by value. A known value has -1, because every stage has it.
  std::vector<StageCode> stages;
  std::map<Link, Crossing> crossings;
};

using Graphs = std::vector<std::shared_ptr<const Graph>>;
using Executables = std::vector<std::shared_ptr<const Executable>>;

// Cuts each of the graphs, which have been through the passes, into stages. They get the same owner for each buffer.
Executables make_executables(const Graphs& graphs, const Placement& placement);

// The stage that `node` runs at. `stage_of` has the stages of its inputs, but -1 for parameters that nothing has used
// yet; those are filled in, and so are the outputs'.
int place_node(const Graph& graph, const Node& node, const Placement& placement, std::vector<int>& stage_of);
// The same for a value that is wanted as it is.
int place_result(const Graph& graph, ValueId value, const Placement& placement, std::vector<int>& stage_of);

}  // namespace pipewright
