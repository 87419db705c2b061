// A step's trace is that of its largest microbatch's graph, with all else that a rank pays for: copies of the weights,
// the update, and recording.
#pragma once

#include "engine/planning/subject.h"
#include "proto/trace.pb.h"

namespace pipewright {

struct Measuring {
  const proto::Config& resolved;
  const proto::Hardware& hardware;
  // Operators are tried on this device, which may be the meta one. Without a device they have no costs.
  std::optional<at::Device> device;
  // If this is set, operators and the update are timed. Otherwise the hardware prices them.
  bool is_timed = false;
};

proto::Trace trace_of(const PlanRequest& request, const Subject& subject, const Measuring& measuring);

}  // namespace pipewright
