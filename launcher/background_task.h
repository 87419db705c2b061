// Work that goes on beside the program, and that the process does not exit without. There is one task at a time. Only
// the thread that makes the collective calls may start one.
#pragma once

#include <exception>
#include <functional>

namespace pipewright {

// The task before must be over, and its failure taken. If this one throws and nobody takes the failure, the process
// prints it when it exits, and exits with status 1.
void start_background_task(std::function<void()> work);
void await_background_task();
// Returns what a finished task threw, once. It does not wait.
std::exception_ptr take_background_failure();

}  // namespace pipewright
