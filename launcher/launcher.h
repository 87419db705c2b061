// The launcher runs one machine's part of a job. The launcher of node 0 serves the job store, so that the store
// outlives every rank.
#pragma once

#include <absl/functional/function_ref.h>

#include <optional>

#include "launcher/failure.h"
#include "pipewright/launch.h"

namespace pipewright {

inline constexpr int kMostRanks = 1024;  // The limit applies to one machine.

// Returns when no rank is left, with the first failure of the last start. Throws an Error if the ranks cannot be
// started. `take_signal` is called often, and gives a signal to pass on to them, or 0.
std::optional<Failure> run_launcher(const LaunchOptions& options, absl::FunctionRef<int()> take_signal);

// Runs the launcher inside a user's program. A stop signal that would end the program, and the ranks with it, goes to
// the ranks first. After SIGTERM, the program ends when they have.
std::optional<Failure> run_launcher_in_program(const LaunchOptions& options, absl::FunctionRef<int()> take_signal);

}  // namespace pipewright
