// Who runs the tasks on each kind of device. The CPU runs them in a plain loop, for checks and trials.
#pragma once

#include <c10/core/Device.h>

#include "kernels/tasks/tasks.h"

namespace pipewright::kernels::tasks {

// Starts the task on the device's current stream. Its rows are not empty.
using Launcher = void (*)(const Task& task, c10::Device device);

void launch_on_cpu(const Task& task, c10::Device device);
// Only in a build with CUDA.
void launch_on_cuda(const Task& task, c10::Device device);

// Returns the one before.
Launcher set_launcher(c10::DeviceType type, Launcher launcher);
void launch(const Task& task, c10::Device device);

}  // namespace pipewright::kernels::tasks
