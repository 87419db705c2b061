// A launcher runs the row kernels on one kind of device. The CPU runs them in a plain loop, for checks and trials.
#pragma once

#include <c10/core/Device.h>

#include "kernels/gpu/row_kernels.h"

namespace pipewright::kernels::gpu {

// A Launcher starts the kernel on the device's current stream. The kernel's rows are never empty.
using Launcher = void (*)(const RowKernel& kernel, c10::Device device);

void launch_on_cpu(const RowKernel& kernel, c10::Device device);
// This function exists only in a build with CUDA.
void launch_on_cuda(const RowKernel& kernel, c10::Device device);

// Returns the previous launcher.
Launcher set_launcher(c10::DeviceType type, Launcher launcher);
void launch(const RowKernel& kernel, c10::Device device);

}  // namespace pipewright::kernels::gpu
