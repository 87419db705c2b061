// These say what a trace is made from: a recorded step, and its graph as one rank of some layout would run it.
#pragma once

#include <map>
#include <span>

#include "engine/runtime/microbatch.h"
#include "passes/pipeline.h"
#include "passes/split_choice.h"
#include "pipewright/step.h"
#include "proto/plan.pb.h"

namespace pipewright {

struct PlanRequest {
  const ModelTensors& model;
  // These are this replica's microbatches, and what each one's graph was before the passes.
  std::span<const Microbatch> microbatches;
  const std::map<const Graph*, Graph>& as_recorded;
  int all_microbatches;  // This counts the microbatches of every replica.
  // If there are no optimizers, the plan assumes that Adam updates every trainable parameter.
  const Optimizers& optimizers;
  // See the fields of these names in proto::Trace.
  bool forwards_first;
  int64_t loss_bytes;
  bool depends_on_microbatches;
  PassOptions passes;

  const Microbatch& largest() const { return *std::ranges::max_element(microbatches, {}, size_of); }
  const Graph& largest_as_recorded() const { return as_recorded.at(largest().graph.get()); }
};

// A Subject is the graph that the plan is made for, as the first tensor-parallel rank would run it.
struct Subject {
  Graph graph;
  std::vector<SplitChoice> choices;  // This is empty without tensor parallelism.
};

Subject subject_of(const PlanRequest& request, const proto::Config& resolved, int tensor_ranks);

// Writes into the plan how each parameter is split, and what is left whole.
void add_splits(const Subject& subject, proto::Plan& plan);

}  // namespace pipewright
