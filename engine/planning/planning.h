#pragma once

#include "engine/parameters/parameter_store.h"
#include "engine/planning/subject.h"

namespace pipewright {

// The call is collective. The first rank of the replica with the largest microbatch plans for that microbatch, and
// every rank gets the plan, or the Error that says why there is none. Rank 0 writes the graphs, the trace, the plan and
// its report if the config asks. If `call` is kEvalStep, only forwards are planned.
proto::Plan agree_on_plan(const ParameterStore& store, const PlanRequest& request, Call call, int largest_replica);

}  // namespace pipewright
