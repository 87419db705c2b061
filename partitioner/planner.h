// From a trace to a plan, and from a plan to a schedule.
#pragma once

#include <span>
#include <string>

#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"
#include "scheduler/schedule.h"

namespace pipewright {

// Throws an Error if the model cannot fill the partitions, or a pin cannot hold.
proto::Plan make_plan(const proto::Trace& trace, const proto::Config& resolved, int ranks);

// The schedule of one step, whose graphs may have other links and another microbatch count than the plan saw. Its
// ranks are the plan's partitions. Without `backward` it has forwards only.
Schedule make_schedule(const proto::Plan& plan, std::span<const Link> links, int microbatches, bool backward);

// The table that a person reads.
std::string to_string(const proto::Plan& plan);

}  // namespace pipewright
