// A plan as a person reads it in a terminal.
#pragma once

#include <string>

#include "proto/plan.pb.h"

namespace pipewright {

std::string to_string(const proto::Plan& plan);

}  // namespace pipewright
