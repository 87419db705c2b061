#pragma once

#include "engine/model_core.h"
#include "engine/recorded_step.h"
#include "engine/step_totals.h"

namespace pipewright {

struct PlanRequest {
  Call call;  // on whose behalf; kEvalStep plans for forwards only
  const RecordedStep& step;
  const StepTotals& totals;
  // Without any, every trainable parameter is taken to be updated by Adam.
  const Optimizers& optimizers;
};

// Collective. The first rank of the replica with the largest microbatch plans for that, and every rank gets the plan,
// or the Error that says why there is none. Rank 0 writes the trace, the plan and its report if the config asks.
proto::Plan agree_on_plan(const ModelCore& core, const PlanRequest& request);

}  // namespace pipewright
