// From a trace to a plan.
#pragma once

#include <cstdint>
#include <vector>

#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

struct Cluster {
  int ranks;
  // By rank: the number of its machine. If it is empty, all share one.
  std::vector<int> machines{};
  // What a rank may use if the config sets no `memory_limit`. 0: any amount.
  int64_t memory_bytes = 0;
  // Whether the plan is for training, or else for forwards only.
  bool training = true;
};

// Searches cuts, schedule, virtual stages and recomputation together, or reads the config's `plan_file`. The same
// arguments give the same plan. Throws an Error if the model cannot fill the stages, a pin cannot hold, or nothing fits
// in memory.
proto::Plan make_plan(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster);

}  // namespace pipewright
