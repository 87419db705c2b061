// These functions write the larger parts of the HTML report. `measured` may be null.
#pragma once

#include <string>

#include "proto/plan.pb.h"
#include "proto/run.pb.h"

namespace pipewright {

std::string loss_section(const proto::Run& run);
std::string timelines_section(const proto::Plan& plan, const proto::Run* measured);
std::string stages_section(const proto::Plan& plan, const proto::Run* measured);
std::string memory_section(const proto::Plan& plan, const proto::Run* measured);

}  // namespace pipewright
