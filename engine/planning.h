#pragma once

#include "engine/model_core.h"
#include "engine/recorded_step.h"

namespace pipewright {

// Collective. The first rank of `replica` plans for the largest of its microbatches, and every rank gets that plan, or
// the Error that says why there is none.
proto::Plan agree_on_plan(const ModelCore& core, const RecordedStep& step, int replica);

}  // namespace pipewright
