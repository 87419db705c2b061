// These functions format a plan for a person to read in a terminal.
#pragma once

#include <string>
#include <string_view>

#include "proto/plan.pb.h"

namespace pipewright {

std::string to_string(const proto::Plan& plan);
// Returns text such as "1 stage" or "2 stages".
std::string counted(int count, std::string_view one, std::string_view many);
// Returns the name of the plan's pipeline as a config spells it.
std::string pipeline_name(const proto::Plan& plan);

}  // namespace pipewright
