// When each forward and backward is expected to run.
#pragma once

#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/workload.h"

namespace pipewright {

struct TimedAction {
  Action action;
  double start;
  double finish;
};

// Starts each action of `order` as soon as its rank is free and what it needs has finished; messages take no time.
// Returns them by finish time, and each after all that it needs even where costs are zero. Ties go to the lower rank,
// so every process gets the same answer.
//
// An event simulation, in O(microbatches * (stages * log ranks + links)).
std::vector<TimedAction> time_actions(const Workload& workload, const Schedule& order);

}  // namespace pipewright
