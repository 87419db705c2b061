// These functions make the schedules that a config can name, for the real costs and links of a workload.
#pragma once

#include <cstdint>

#include "scheduler/schedule.h"
#include "scheduler/workload.h"

namespace pipewright {

enum class Order : uint8_t {
  kForwardsOnly,
  kSimple,       // A stage runs all its forwards, then all its backwards.
  kInterleaved,  // Forwards and whole backwards take turns. With one stage on each rank, that is exactly 1F1B.
  kZeroBubble,   // Backwards are split, and weight gradients fill the gaps.
};

struct ScheduleOptions {
  Order order;
  // The field caps a rank's live activations, in microbatches through all its stages. The first two orders have no cap.
  int active_microbatches;
};

// Returns a stage's rank. Six stages go to ranks 0 1 2 2 1 0 under kZeroBubble, and otherwise 0 1 2 0 1 2.
int rank_of_stage(Order order, int stage, int ranks);

// Plays the step through under a few policies (see list_scheduler.h), and keeps the shortest. A very large step gets
// fewer tries. Any placement of stages will do. The result is the same in every process.
Schedule generate(const Workload& workload, ScheduleOptions options);

// Estimates how many actions `generate` handles, as a measure of its cost.
int64_t effort_to_generate(const Workload& workload, ScheduleOptions options);

}  // namespace pipewright
