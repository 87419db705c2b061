#pragma once

#include "engine/planning/subject.h"
#include "engine/step/step_totals.h"

namespace pipewright {

// The result refers to all of the arguments but `totals`.
inline PlanRequest plan_request(const ModelTensors& model, const RecordedStep& step, const StepTotals& totals,
                                const Optimizers& optimizers, const Compiler& compiler) {
  return {.model = model,
          .microbatches = step.microbatches,
          .as_recorded = step.as_recorded,
          .all_microbatches = totals.microbatches,
          .optimizers = optimizers,
          .forwards_first = totals.needs_forwards,
          .loss_bytes = step.loss.tail ? step.loss.tail->bytes() : 0,
          .depends_on_microbatches = totals.depends_on_microbatches,
          .passes = compiler.options(!step.first_read)};
}

}  // namespace pipewright
