// What a trace or a plan from outside must satisfy before anything indexes with its numbers.
#pragma once

#include <cstdint>

#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright::proto {

// Microbatches times stages and links: what one schedule may hold.
inline constexpr int64_t kLargestStep = 1 << 22;

// Both throw an Error that names the first field at fault, as in "stages[2].partition".
void check_soundness(const Plan& plan);
void check_soundness(const Trace& trace);

}  // namespace pipewright::proto
