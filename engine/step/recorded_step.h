// In the first half of a step, this replica's batch is cut and recorded, and all ranks agree on it. Nothing lasting has
// happened yet, so a failure anywhere here is an Error on every rank, after which the job can go on.
#pragma once

#include <functional>
#include <map>
#include <vector>

#include "engine/loss/deriver.h"
#include "engine/parameters/parameter_store.h"
#include "engine/parameters/sparse_rows.h"
#include "engine/runtime/compiler.h"
#include "engine/step/call_scope.h"
#include "pipewright/batch.h"
#include "tracer/step_context.h"

namespace pipewright {

struct StepRequest {
  Claim claim;       // It may hold a failure already.
  RandomKey random;  // It is the same on all replicas.
  const detail::BindBatch& bind;
  int microbatches;
  bool accumulates = false;  // Other calls add to the same gradients.
  JoinedLoss loss;
  Slice part{0, 1};  // Only this part of the batch is recorded.
  // If this is set, the loss is derived as if there were replicas.
  bool as_replica = false;
};

struct RecordedStep {
  bool has_batch = false;
  std::vector<Microbatch> microbatches;
  // For the graph of each microbatch, this has what it was before the passes.
  std::map<const Graph*, Graph> as_recorded;
  DerivedLoss loss;
  SparseRows sparse_rows;
  bool has_draws = false;

  // These fields note what the engine should warn of once; see Recording.
  std::optional<int> first_read;
  std::optional<int> first_batch_norm;
  std::optional<int> first_synchronized_norm;
  const char* not_static = nullptr;  // See Script::refuse.
};

// The call is collective.
RecordedStep record_step(ParameterStore& store, Compiler& compiler, LossDeriver& deriver, StepContext& context,
                         const CallScope& scope, const StepRequest& request);

// Works like gather_replicas, from inside the step function or the code of `run` that this thread is in. Every replica
// must come to the same calls. `rows` is on the CPU, and is no activation.
at::Tensor gather_in_step(const at::Tensor& rows);

// Takes the microbatches through the passes once more, after the compiler has adopted other splits.
void compile_again(RecordedStep& step, Compiler& compiler);

// Records `code` and runs it as it goes; see Evaluator. The call is collective within one replica, or
// among all if they shard the weights.
NamedTensors record_and_run(ParameterStore& store, StepContext& context, const CallScope& scope, RandomKey random,
                            const std::function<NamedTensors()>& code);

}  // namespace pipewright
