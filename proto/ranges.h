#pragma once

#include "proto/config.pb.h"

namespace pipewright::proto {

// Throws an Error for a value that would be wrong in a job of any size.
void check_ranges(const Config& config);

}  // namespace pipewright::proto
