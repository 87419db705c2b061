// Runs a schedule on paper: times it, finds its peak memory, and proves it free of deadlock.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/workload.h"

namespace pipewright {

struct Simulation {
  struct Rank {
    std::vector<TimedAction> timeline;  // its computations
    int64_t peak_bytes = 0;             // of microbatches and messages
    // Its live activations, in microbatches through all its stages.
    double peak_microbatches = 0;
  };

  // Empty if the schedule is sound. Otherwise the first fault, and the rest means nothing: a deadlock, a message that
  // lands in another's receive, or an action that is left out, runs twice, or runs before what it needs is on its rank.
  std::string fault;
  std::vector<Rank> ranks;
  double step_time = 0;
  // One minus the busiest rank's work over the longest span of any rank, from its first start to its last finish.
  double bubble_rate = 0;
};

// The order is checked on the least forgiving transport: no tags, no buffers, and both ends block until they meet.
// Times are those of one that does not block: a computation starts once its rank is free and its messages are there.
Simulation simulate(const Workload& workload, const Schedule& schedule);

}  // namespace pipewright
