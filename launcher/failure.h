// These functions create the record of a job's first failure, describe it and hand it to torchrun.
#pragma once

#include <exception>
#include <string>
#include <string_view>
#include <utility>

#include "pipewright/error.h"
#include "proto/failure.pb.h"

namespace pipewright {

using proto::Failure;

// A Blame is an Error that is one rank's fault, whichever rank throws it.
class Blame : public Error {
 public:
  Blame(int rank, std::string_view fault);

  int rank() const { return rank_; }
  std::string_view fault() const;

 private:
  int rank_;
};

Failure make_failure(Failure::Kind kind, int rank, std::string_view host, std::string_view message);
// Returns text such as "rank 2 on HOST failed first: ...".
std::string describe(const Failure& failure);
// torchrun shows the earliest of its workers' files as the root cause.
void write_torchrun_error_file(const Failure& failure, int own_rank);

// Returns an exception's message, without LibTorch's backtrace.
std::string message_of(const std::exception_ptr& exception);

// Returns what `check` throws, or null if it does not throw.
template <class Check>
std::exception_ptr failure_of(Check&& check) {
  try {
    std::forward<Check>(check)();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

// Flushes the output and exits with status 1, without waiting for other threads.
[[noreturn]] void exit_with_failure();

}  // namespace pipewright
