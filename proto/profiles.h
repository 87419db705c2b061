// These functions find hardware profiles. The built-in ones are the files in proto/profiles.
#pragma once

#include <string_view>

#include "proto/hardware.pb.h"

namespace pipewright::proto {

// Returns the built-in profile of that name, or else reads that file. Throws an Error if it is neither.
Hardware find_hardware(std::string_view name_or_file);

// These are for a job whose config names no hardware. A GPU is known by the name that its driver gives.
const Hardware& nominal_core();
Hardware hardware_of_gpu(std::string_view name);

}  // namespace pipewright::proto
