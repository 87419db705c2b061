// What a launcher tells a process about its job.
#pragma once

#include <absl/time/time.h>

#include <optional>
#include <string>
#include <vector>

#include "launcher/network.h"

namespace pipewright {

// Launchers nest, and these are in order from the innermost, which wins.
enum class Launcher : uint8_t { kPipewright, kTorchrun, kOpenMpi, kPmi, kSlurm };

struct RankEnvironment {
  Launcher launcher = Launcher::kPipewright;
  int rank;
  int size;
  int local_rank;
  // It is unknown if the launcher does not say. The ranks may then be on one machine or on several.
  std::optional<int> local_size;
  // There may be none on one machine.
  std::optional<Endpoint> rendezvous;
  // Otherwise rank 0 serves it.
  bool launcher_serves_store = false;
  // The same on all ranks of a job.
  std::string job;
  int restarts = 0;

  bool is_one_machine() const { return local_size == size; }
};

// Nothing if no launcher started this process. An Error if its variables are incomplete or malformed.
std::optional<RankEnvironment> read_rank_environment();
// Returns the one address on which this rank takes connections.
std::string listening_address(const RankEnvironment& environment, const std::string& interface);
// For each launcher, a line on whether its variables are obeyed, and why.
std::vector<std::string> explain_environment();
// For a process that runs alone: if it has inherited a count of tasks, says how to start them all.
void mention_inherited_tasks();

// This process's environment as NAME=value, changed so that a child reads `rank` from it.
std::vector<std::string> child_environment(const RankEnvironment& rank, const std::string& interface);

// What the user may set, under any launcher.
struct LaunchSettings {
  absl::Duration rendezvous_timeout;
  absl::Duration heartbeat_timeout;
  std::string interface;
  std::string job;
};
LaunchSettings read_launch_settings();

}  // namespace pipewright
