// A trace or a plan from outside must pass these checks before anything indexes with its numbers.
#pragma once

#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright::proto {

// Both throw an Error that names the first field at fault, as in "stages[2].partition".
void validate(const Plan& plan);
void validate(const Trace& trace);
void validate(const Hardware& hardware);

}  // namespace pipewright::proto
