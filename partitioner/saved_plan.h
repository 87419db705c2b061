#pragma once

#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Returns the plan in the config's `plan_file`, for a job of `ranks` ranks and a model with the parameters of `trace`.
// Its cuts, schedule and recomputation stand; the replicas and microbatches are the job's. Throws an Error if it was
// made for another model or number of partitions, or if the config asks for what it does not do.
proto::Plan reuse_plan(const proto::Trace& trace, const proto::Config& resolved, int ranks, bool training);

}  // namespace pipewright
