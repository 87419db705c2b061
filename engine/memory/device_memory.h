#pragma once

#include <cstdint>

namespace pipewright {

// Returns the machine's memory, or the limit of this process's control group if that is lower.
int64_t device_memory_bytes();

}  // namespace pipewright
