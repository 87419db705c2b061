#pragma once

#include <string>

namespace pipewright::kernels::gpu {

// Returns the binary for a compute capability, such as 90. It needs no GPU. Throws NVRTC's log as a runtime_error.
std::string compile_with_nvrtc(const std::string& source, int capability);
std::string nvrtc_version();

}  // namespace pipewright::kernels::gpu
