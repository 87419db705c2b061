// A plan as a person reads it in a terminal.
#pragma once

#include <string>
#include <string_view>

#include "proto/plan.pb.h"

namespace pipewright {

std::string to_string(const proto::Plan& plan);
// "1 stage", or "2 stages".
std::string counted(int count, std::string_view one, std::string_view many);
// As a config spells it.
std::string pipeline_name(const proto::Plan& plan);

}  // namespace pipewright
