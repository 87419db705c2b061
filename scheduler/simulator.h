// The simulator runs a schedule on paper: it times the schedule, finds its peak memory, and proves it free of deadlock.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/workload.h"

namespace pipewright {

struct Simulation {
  struct Rank {
    std::vector<TimedAction> timeline;  // The timeline holds the rank's computations.
    int64_t peak_bytes = 0;             // The peak counts microbatches and messages.
    // The peak measures the rank's live activations, in microbatches through all its stages.
    double peak_microbatches = 0;
  };

  // The string is empty if the schedule is sound. Otherwise it names the first fault, and the other fields mean
  // nothing. A fault is a deadlock, a message that lands in another's receive, or an action that is left out, runs
  // twice, or runs before what it needs is on its rank.
  std::string fault;
  std::vector<Rank> ranks;
  double step_time = 0;
  // The rate is one minus the busiest rank's work over the longest span of any rank, from its first start to its last
  // finish.
  double bubble_rate = 0;
};

// The order is checked on the least forgiving transport: no tags, no buffers, and both ends block until they meet.
// Times are those of one that does not block: a computation starts once its rank is free and its messages are there.
Simulation simulate(const Workload& workload, const Schedule& schedule);

}  // namespace pipewright
