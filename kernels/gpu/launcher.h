// A Launcher starts kernels on one kind of device, on its current stream. The CPU has one too.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string>

#include "kernels/gpu/row_kernels.h"

namespace pipewright::kernels::rows {
struct Launch;
}

namespace pipewright::kernels::gpu {

struct Launcher {
  // The kernel's rows are never empty.
  void (*kernel)(const RowKernel& kernel, c10::Device device) = nullptr;
  // If the program cannot be compiled, this starts nothing, and returns the reason.
  std::optional<std::string> (*program)(const rows::Launch& launch, c10::Device device) = nullptr;
};

void launch_on_cpu(const RowKernel& kernel, c10::Device device);
std::optional<std::string> launch_program_on_cpu(const rows::Launch& launch, c10::Device device);
// These two exist only in a build with CUDA.
void launch_on_cuda(const RowKernel& kernel, c10::Device device);
std::optional<std::string> launch_program_on_cuda(const rows::Launch& launch, c10::Device device);

// Returns the previous launcher.
Launcher set_launcher(c10::DeviceType type, Launcher launcher);
void launch(const RowKernel& kernel, c10::Device device);
std::optional<std::string> launch(const rows::Launch& launch, c10::Device device);

}  // namespace pipewright::kernels::gpu
