// The order of each rank's forwards and backwards, for one stage a rank. add_messages makes such an order runnable.
#pragma once

#include <span>
#include <vector>

#include "scheduler/schedule.h"
#include "scheduler/workload.h"

namespace pipewright {

Schedule order_forwards(const Workload& workload);

// Each stage runs forwards until it holds `in_flight[stage]` microbatches, and then takes turns, backward first. With
// room for every microbatch that is the simple schedule; with one_forward_one_backward's counts it is this:
//
//   stage 0   F0 F1 F2 .. .. B0 F3 B1 .. B2 .. B3
//   stage 1      F0 F1 .. B0 F2 B1 F3 B2 .. B3
//   stage 2         F0 B0 F1 B1 F2 B2 F3 B3
//
// No count may exceed an earlier stage's. Then a backward never waits for a forward that its own rank has yet to run,
// whatever the links are.
Schedule order_training(const Workload& workload, std::span<const int> in_flight);

// The microbatches that each stage holds under 1F1B: one for itself and each later stage, up to `cap`.
std::vector<int> one_forward_one_backward(int stages, int cap);

}  // namespace pipewright
