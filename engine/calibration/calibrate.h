// Calibration measures a hardware profile. It records small steps and times their operators as a plan's trials do, so
// each rate is of the kernels that a step would run, and in the units in which a trace counts their work.
#pragma once

#include <memory>

#include "engine/transport/job.h"
#include "proto/hardware.pb.h"

namespace pipewright {

// All ranks measure at once, since they share caches, memory and power as they will in a job. The call is collective.
// The config gives the device.
proto::Hardware calibrate(const std::shared_ptr<Job>& job, const proto::Config& config);

}  // namespace pipewright
