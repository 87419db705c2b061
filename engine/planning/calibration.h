// These functions measure how fast this job's links and updates are, for a plan with timed costs.
#pragma once

#include "engine/device/rank_device.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Times messages within a machine and between two, where the job has such links. The call is collective, and every rank
// gets the results.
void measure_links(Job& job, const RankDevice& own, proto::Trace& trace);

// Returns the seconds that an update takes per byte of parameters, gradients and state, when they total about `bytes`.
double measure_update(int64_t bytes, at::Device device);

}  // namespace pipewright
