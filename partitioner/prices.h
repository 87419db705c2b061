// These functions turn the counts in a trace into seconds, at the rates of a hardware profile.
//
// A task takes as long as its arithmetic or its traffic to memory, whichever is slower, as in the roofline model. A CPU
// launches a task and then runs it, while a GPU runs one as its host launches the next.
#pragma once

#include <string>

#include "proto/trace.pb.h"

namespace pipewright {

double flops_per_second(const proto::Hardware& hardware, const proto::Trace::Task& task);
double seconds_of(const proto::Hardware& hardware, const proto::Trace::Task& task);

// Gives a time to each operator and update that has none.
void price_unmeasured(proto::Trace& trace, const proto::Hardware& hardware);

// Replaces every time in the trace and its alternatives, measured ones too.
void price(proto::Trace& trace, const proto::Hardware& hardware);

// Returns the nominal core for a trace that names no hardware.
const proto::Hardware& hardware_of(const proto::Trace& trace);

// Returns a sentence that says where the trace's times came from.
std::string describe_rates(const proto::Trace& trace);

}  // namespace pipewright
