// These functions read and write the environment variables in which a launcher tells a process about its job.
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
  // The local size is unknown if the launcher does not say. The ranks may then be on one machine or on several.
  std::optional<int> local_size;
  // A job may have no rendezvous address if it runs on one machine.
  std::optional<Endpoint> rendezvous;
  // If the launcher does not serve the job store, rank 0 does.
  bool launcher_serves_store = false;
  // The job's name is the same on all ranks of a job.
  std::string job;
  int restarts = 0;

  bool is_one_machine() const { return local_size == size; }
};

// Returns nothing if no launcher started this process. Throws an Error if its variables are incomplete or malformed.
std::optional<RankEnvironment> read_rank_environment();
// Returns the one address on which this rank takes connections.
std::string listening_address(const RankEnvironment& environment, const std::string& interface);
// Returns a line for each launcher, which says whether its variables are obeyed, and why.
std::vector<std::string> explain_environment();
// Call in a process that runs alone. If it has inherited a count of tasks, this prints how to start them all.
void mention_inherited_tasks();

// Returns this process's environment as NAME=value, changed so that a child reads `rank` from it.
std::vector<std::string> child_environment(const RankEnvironment& rank, const std::string& interface);

// The user may choose these settings under any launcher.
struct LaunchSettings {
  absl::Duration rendezvous_timeout;
  absl::Duration heartbeat_timeout;
  std::string interface;
  std::string job;
};
LaunchSettings read_launch_settings();

}  // namespace pipewright
