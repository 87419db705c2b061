#pragma once

#include <c10/core/Device.h>

#include <map>
#include <string>

namespace pipewright::kernels {

// Runs each kind of kernel on the device, forward and backward, in all three dtypes and on odd shapes and strides, and
// compares it with the unfused operators on the CPU. Returns what went wrong with those that differ, by the name of
// their rewrite. The name for scale_and_square is "gradient_pass".
std::map<std::string, std::string> check_gpu_kernels(c10::Device device);

}  // namespace pipewright::kernels
