#include "cli/launch.h"

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>

#include "cli/command.h"
#include "cli/flags.h"
#include "pipewright/error.h"

namespace pipewright::cli {
namespace {

int run_launch(const Arguments& arguments) {
  const std::optional<int> ranks = absl::GetFlag(FLAGS_n);
  if (!ranks || arguments.operands.empty()) {
    throw Error("launch needs a number of ranks and a program, as in `pipewright launch -n 2 -- ./program`.");
  }
  return run_job({.ranks = *ranks, .command = arguments.operands});
}

}  // namespace

int run_job(const LaunchOptions& options) {
  const JobResult result = launch(options);
  if (result.status != 0) absl::FPrintF(stderr, "pipewright: %s\n", result.failure);
  return result.status;
}

Command launch_command() {
  return {
      .name = "launch",
      .summary = "Start a program on several ranks of this machine",
      .usage = "-n N -- PROGRAM [ARGUMENT...]",
      .details =
          "Each rank finds the others by calling pipewright::World::join(). When one fails, the rest are ended, and\n"
          "the exit status is that rank's. Signals are passed on, and no rank outlives the launcher.",
      .flags = {{FLAGS_n, "N"}},
      .run = run_launch,
  };
}

}  // namespace pipewright::cli
