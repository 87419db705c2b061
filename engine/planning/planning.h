#pragma once

#include <map>
#include <span>

#include "engine/parameters/parameter_store.h"
#include "engine/runtime/microbatch.h"
#include "passes/pipeline.h"

namespace pipewright {

struct PlanRequest {
  Call call;  // This call asks for the plan. For kEvalStep, only forwards are planned.
  // These are this replica's microbatches, and what each one's graph was before the passes.
  std::span<const Microbatch> microbatches;
  const std::map<const Graph*, Graph>& as_recorded;
  int all_microbatches;  // This counts the microbatches of every replica.
  int largest_replica;   // This replica has the largest microbatch.
  // If there are no optimizers, the plan assumes that Adam updates every trainable parameter.
  const Optimizers& optimizers;
  // See the fields of these names in proto::Trace.
  bool forwards_first;
  int64_t loss_bytes;
  bool depends_on_microbatches;
  PassOptions passes;
};

// The call is collective. The first rank of the replica with the largest microbatch plans for that microbatch, and
// every rank gets the plan, or the Error that says why there is none. Rank 0 writes the graphs, the trace, the plan and
// its report if the config asks.
proto::Plan agree_on_plan(const ParameterStore& store, const PlanRequest& request);

}  // namespace pipewright
