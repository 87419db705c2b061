#include "tensors/threads.h"

#include <absl/log/absl_check.h>
#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <exception>

namespace pipewright {

void parallel_for(int64_t count, int64_t grain, absl::FunctionRef<void(int64_t, int64_t)> body) {
  // LibTorch's C interface would turn an exception into a number.
  struct Loop {
    absl::FunctionRef<void(int64_t, int64_t)> body;
    std::atomic_flag has_failed;
    std::exception_ptr failure;
  } loop{body};
  const auto run = [](int64_t begin, int64_t end, void* context) {
    Loop& loop = *static_cast<Loop*>(context);
    try {
      loop.body(begin, end);
    } catch (...) {
      if (!loop.has_failed.test_and_set()) loop.failure = std::current_exception();
    }
  };
  ABSL_CHECK_EQ(torch_parallel_for(0, count, grain, run, &loop), AOTI_TORCH_SUCCESS);
  if (loop.failure) std::rethrow_exception(loop.failure);
}

}  // namespace pipewright
