// A device of its own to LibTorch, whose memory is the host's and whose operators are the CPU's. As a GPU does, it
// refuses to mix its tensors with the CPU's. Its groups are StrictGroups.
#pragma once

#include <cstdint>

namespace pipewright::testing {

// Makes it the process's accelerator. If ranks `share` it, they all see the same one.
void install_simulated_gpu(bool share);
bool gpu_is_simulated();

// How often the host has waited for it so far: for a number, or for a copy that blocks.
int64_t waits_for_simulated_gpu();

}  // namespace pipewright::testing
