// This allocator provides the memory of CPU tensors once a process has joined a world.
//
// By default a large tensor is mapped when it is made and unmapped when it is freed, so every step pays again for each
// page that it touches. Here freed memory stays with malloc, in huge pages where the system gives them, and a steady
// step takes no page faults. The bytes are also counted, which is how costs and peaks are measured.
#pragma once

#include <cstdint>

namespace pipewright {

// Does nothing if the program has installed an allocator itself, or PIPEWRIGHT_KEEP_ALLOCATOR is set. Nothing is
// counted then.
void install_allocator();
// Gives freed memory back to the system.
void release_free_memory();

int64_t bytes_in_cpu_tensors();
int64_t peak_of_cpu_tensors();
void reset_peak_of_cpu_tensors();

}  // namespace pipewright
