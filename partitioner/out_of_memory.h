#pragma once

#include <string>

#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Explains why nothing fits in the plan's memory limit. The text says what is largest in `leanest`, the plan that needs
// the least, and what would fit.
std::string explain_out_of_memory(const proto::Plan& leanest, const proto::Trace& trace, const proto::Config& resolved);

}  // namespace pipewright
