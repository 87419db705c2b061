// A background task runs beside the program, and the process waits for it before it exits. There is one task at a time.
// Only the thread that makes the collective calls may start one.
#pragma once

#include <exception>
#include <functional>

namespace pipewright {

// Call only after the previous task has ended and its failure has been taken. If this one throws and nobody takes the
// failure, the process prints it when it exits, and exits with status 1.
void start_background_task(std::function<void()> work);
void await_background_task();
// Returns what a finished task threw, once. It does not wait.
std::exception_ptr take_background_failure();

}  // namespace pipewright
