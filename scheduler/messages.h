// This pass compiles the sends and receives into an order of computations.
#pragma once

#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/workload.h"

namespace pipewright {

// Adds one send and one receive for each link between two ranks, each microbatch and each direction.
//
// All actions go into one list by expected finish time, with each message right after its producer, and every rank
// takes its own part of that list. This cannot deadlock, even without tags or buffers: the first entry that has not
// happened is next on every rank that it involves. Wrong costs only make it slower. A receive comes before every action
// that should finish after the message is ready, so the transfer can overlap those.
Schedule add_messages(const Workload& workload, std::vector<TimedAction> timeline);

}  // namespace pipewright
