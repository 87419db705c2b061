// In the first half of a step, this replica's batch is cut and recorded, and all ranks agree on it. Nothing lasting has
// happened yet, so a failure anywhere here is an Error on every rank, after which the job can go on.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "engine/parameters/parameter_store.h"
#include "engine/runtime/compiler.h"
#include "engine/step/call_scope.h"
#include "pipewright/batch.h"
#include "tracer/step_context.h"

namespace pipewright {

// This callback cuts the batch into that many microbatches, and binds each to the step function.
using BindBatch = std::function<detail::BoundBatch(int microbatches)>;

struct RecordedStep {
  bool has_batch = false;
  std::vector<Microbatch> microbatches;
  // For the graph of each microbatch, this has what it was before the passes.
  std::map<const Graph*, Graph> as_recorded;

  // These fields note what the engine should warn of once; see Recording.
  std::optional<int> first_read;
  std::optional<int> first_batch_norm;
  bool loss_is_sum = false;
};

// The call is collective. `claim` may hold a failure already.
RecordedStep record_step(ParameterStore& store, Compiler& compiler, StepContext& context, const CallScope& scope,
                         Claim claim, RandomKey random, const BindBatch& bind);

// Records `code` and runs it as it goes; see Evaluator. The call is collective within one pipeline.
NamedTensors record_and_run(ParameterStore& store, StepContext& context, const CallScope& scope, RandomKey random,
                            const std::function<NamedTensors()>& code);

}  // namespace pipewright
