// From a trace to a plan, and from a plan to a schedule.
#pragma once

#include <span>
#include <string>

#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"
#include "scheduler/schedule.h"

namespace pipewright {

struct Cluster {
  int ranks;
  // Consecutive ranks share a machine. 0: all do.
  int ranks_per_machine = 0;
  // What a rank may use if the config sets no `memory_limit`. 0: any amount.
  int64_t memory_bytes = 0;
  // Whether the plan is for training, or else for forwards only.
  bool training = true;
};

// Throws an Error if the model cannot fill the partitions, a pin cannot hold, or nothing fits in memory.
proto::Plan make_plan(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster);

// The schedule of one step, whose graphs may have other links and another microbatch count than the plan saw. Its
// ranks are the plan's partitions. Without `backward` it has forwards only.
Schedule make_schedule(const proto::Plan& plan, std::span<const Link> links, int microbatches, bool backward);

// The table that a person reads.
std::string to_string(const proto::Plan& plan);

}  // namespace pipewright
