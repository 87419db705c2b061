// A device of its own to LibTorch, whose memory is the host's and whose operators are the CPU's. As a GPU does, it
// refuses to mix its tensors with the CPU's. Its groups are StrictGroups, and its autocast is LibTorch's own with
// CUDA's lists. It is a library of its own, so that Python's tests can load it too.
#pragma once

#include <cstdint>

namespace pipewright::testing {

extern "C" {

// Makes it the process's accelerator. If ranks `share` it, they all see the same one.
void install_simulated_gpu(bool share);
bool gpu_is_simulated();

// How often the host has waited for it so far: for a number, or for a copy that blocks.
int64_t waits_for_simulated_gpu();
// How many bytes have been copied to it so far.
int64_t bytes_sent_to_simulated_gpu();
// How often the memory at that address has been cast to 16 bits.
int64_t casts_on_simulated_gpu(const void* memory);
// The first starts or stops a count of the kernels other than matrix products and attention, and of their bytes.
void count_work_on_simulated_gpu(bool is_counted);
int64_t launches_on_simulated_gpu();
int64_t bytes_moved_on_simulated_gpu();

}  // extern "C"

}  // namespace pipewright::testing
