// Who runs the kernels on each kind of device. The CPU runs them in a plain loop, for checks and trials.
#pragma once

#include <c10/core/Device.h>

#include "kernels/gpu/row_kernels.h"

namespace pipewright::kernels::gpu {

// Starts the kernel on the device's current stream. Its rows are not empty.
using Launcher = void (*)(const RowKernel& kernel, c10::Device device);

void launch_on_cpu(const RowKernel& kernel, c10::Device device);
// Only in a build with CUDA.
void launch_on_cuda(const RowKernel& kernel, c10::Device device);

// Returns the one before.
Launcher set_launcher(c10::DeviceType type, Launcher launcher);
void launch(const RowKernel& kernel, c10::Device device);

}  // namespace pipewright::kernels::gpu
