// A graph cut into stages: what each stage runs, and what crosses between them.
#pragma once

#include <algorithm>
#include <map>
#include <span>
#include <vector>

#include "engine/rewrite/rewriter.h"
#include "partitioner/placement.h"
#include "scheduler/schedule.h"
#include "tracer/graph.h"
#include "tracer/model_tensors.h"

namespace pipewright {

struct Instruction {
  const Node* node;
  const Kernel* kernel = nullptr;
  // The kernel's inputs that are parameters, and whose gradients are summed on this stage.
  InputSet direct;
  // Values that nothing needs once this instruction has its inputs, or has made them.
  ValueIds last_uses;
};

// What goes along a link, in this order. A value goes straight to each stage that needs it.
struct Crossing {
  std::vector<ValueId> values;
  std::vector<ValueId> gradients;  // those of the values whose gradient comes back
};

struct StageProgram {
  std::vector<Instruction> instructions;
  // The parameters that get a gradient here, once each.
  std::vector<int> trained;
};

struct Program {
  // Rewrites the graph. Nothing is placed yet.
  Program(Graph recorded, std::span<const NamedRule> rules, bool may_draw);

  // Null for a node that runs as it was recorded.
  const Kernel* kernel_of(const Node& node) const;
  // The stage that hands in a result. That is the first for a known one.
  int owner_of(ValueId value) const { return std::max(stage_of[value], 0); }

  Graph graph;
  std::vector<bool> has_gradient;  // by value
  absl::flat_hash_map<const Node*, Kernel> kernels;
  std::vector<int> live;

  std::vector<int> stage_of;  // by value; known values are on every stage
  std::vector<StageProgram> stages;
  std::map<Link, Crossing> crossings;
};

// Places the programs of one step. They are placed together because they share one owner for each buffer.
void place(std::span<Program* const> programs, const Placement& placement);

// The stage that `node` runs at. `stage_of` has the stages of its inputs, but -1 for parameters that nothing has used
// yet; those are filled in, and so are the outputs'.
int place_node(const Graph& graph, const Node& node, const Placement& placement, std::vector<int>& stage_of);
// The same for a value that is wanted as it is.
int place_result(const Graph& graph, ValueId value, const Placement& placement, std::vector<int>& stage_of);

// Turns the exception that is being handled into an Error that names the operator and its module.
[[noreturn]] void rethrow_with_place(const Graph& graph, const Node& node, const ModelTensors& model);

}  // namespace pipewright
