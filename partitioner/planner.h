// The planner turns a trace into a plan.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

struct Cluster {
  int ranks;
  // The vector gives the number of each rank's machine. If it is empty, all ranks share one.
  std::vector<int> machines{};
  // A rank may use this much if the config sets no `memory_limit`. Zero means any amount.
  int64_t memory_bytes = 0;
  // If this is false, the plan is for forwards only.
  bool training = true;
};

// Returns false if the trace has too few operators with parameters for the config's stages, or if they defy its pins.
bool can_cut_as_asked(const proto::Trace& trace, const proto::Config& resolved);

// Searches cuts, schedule, virtual stages and recomputation together, or reads the config's `plan_file`. The same
// arguments give the same plan. Throws an Error if the model cannot fill the stages, a pin cannot hold, or nothing fits
// in memory.
proto::Plan make_plan(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster);

}  // namespace pipewright
