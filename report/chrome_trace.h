// This file writes a measured step in the Trace Event Format, for chrome://tracing and Perfetto.
#pragma once

#include <string>

#include "proto/plan.pb.h"
#include "proto/run.pb.h"

namespace pipewright {

// Each rank is a process. "otherData" holds the step's time and each rank's peak bytes, as expected and as measured.
std::string chrome_trace(const proto::Plan& plan, const proto::Run& run);

}  // namespace pipewright
