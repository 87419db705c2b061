#include "cli/launch.h"

#include <absl/flags/flag.h>
#include <absl/strings/str_format.h>

#include "cli/command.h"
#include "cli/flags.h"
#include "launcher/signal_queue.h"
#include "pipewright/error.h"

ABSL_FLAG(int, nodes, 1, "number of machines, each of which runs this command");
ABSL_FLAG(int, node_rank, 0, "number of this machine, from 0");
ABSL_FLAG(std::string, rendezvous, "", "address of machine 0, with a free port");
ABSL_FLAG(std::string, interface, "", "network interface to listen on (default: the one that leads to machine 0)");
ABSL_FLAG(int, max_restarts, 0, "number of times that all ranks are started again after a failure");
ABSL_FLAG(double, grace_seconds, 30, "time that ranks have to save after a signal");

namespace pipewright::cli {
namespace {

int run_launch(const Arguments& arguments) {
  const std::optional<int> ranks = absl::GetFlag(FLAGS_n);
  if (!ranks || arguments.operands.empty()) {
    throw Error("launch needs a number of ranks and a program, as in `pipewright launch -n 2 -- ./program`.");
  }
  return run_job({.ranks = *ranks,
                  .command = arguments.operands,
                  .max_restarts = absl::GetFlag(FLAGS_max_restarts),
                  .grace_seconds = absl::GetFlag(FLAGS_grace_seconds),
                  .nodes = absl::GetFlag(FLAGS_nodes),
                  .node_rank = absl::GetFlag(FLAGS_node_rank),
                  .rendezvous = absl::GetFlag(FLAGS_rendezvous),
                  .interface = absl::GetFlag(FLAGS_interface)});
}

}  // namespace

int run_job(const LaunchOptions& options) {
  const SignalQueue signals;
  const std::optional<Failure> failure = run_launcher(options, [&] { return signals.take(); });
  if (!failure) return 0;
  absl::FPrintF(stderr, "pipewright: %s\n", describe(*failure));
  return failure->status() != 0 ? failure->status() : 1;
}

Command launch_command() {
  return {
      .name = "launch",
      .summary = "Start a program on several ranks",
      .usage = "-n N [FLAGS] -- PROGRAM [ARGUMENT...]",
      .details =
          "Starts N ranks on this machine, which find the others by calling pipewright::World::join(). When one "
          "fails,\n"
          "the rest are ended, and its cause is printed last. Signals are passed on, and no rank outlives the "
          "launcher.",
      .flags = {{FLAGS_n, "N"},
                {FLAGS_nodes, "N"},
                {FLAGS_node_rank, "N"},
                {FLAGS_rendezvous, "HOST:PORT"},
                {FLAGS_interface, "NAME"},
                {FLAGS_max_restarts, "N"},
                {FLAGS_grace_seconds, "S"}},
      .run = run_launch,
  };
}

}  // namespace pipewright::cli
