// How fast this job's links and updates are, for a plan with timed costs.
#pragma once

#include "engine/device/rank_device.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Collective. Times messages between rank 0 and `peer`; every rank gets the result.
proto::Trace::Link measure_link(Job& job, const RankDevice& own, int peer);

// The seconds that an update takes for each byte of parameters, gradients and state, when there are about `bytes`.
double measure_update(int64_t bytes, at::Device device);

}  // namespace pipewright
