// Our loops run on LibTorch's own threads.
//
// at::parallel_for is a template that silently uses one thread in code that is compiled without OpenMP. Compiling with
// it could bring a second OpenMP runtime into the process, so this goes through the copy inside LibTorch.
#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>

namespace pipewright {

// Calls `body(begin, end)` on runs that cover [0, count), with at least `grain` for each thread. It rethrows the first
// exception. The body sees none of the calling thread's modes.
void parallel_for(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t, int64_t)> body);

}  // namespace pipewright
