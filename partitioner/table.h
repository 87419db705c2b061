// A plan as a person reads it in a terminal.
#pragma once

#include <string>

#include "proto/plan.pb.h"

namespace pipewright {

std::string to_string(const proto::Plan& plan);
// As a config spells it.
std::string pipeline_name(const proto::Plan& plan);

}  // namespace pipewright
