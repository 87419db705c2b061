// Runs a job on this machine.
#pragma once

#include <string>
#include <vector>

namespace pipewright {

inline constexpr int kMostRanks = 1024;

struct LaunchOptions {
  int ranks;
  std::vector<std::string> command;  // The program, then its arguments.
};

struct JobResult {
  // 0; or the exit status of the rank that failed first; or 128 plus the signal that ended it or the job.
  int status = 0;
  // What went wrong, for a person. Empty if nothing did.
  std::string failure{};
};

// Starts the ranks and returns when none is left. An Error if they cannot be started.
//
// Meanwhile the calling thread takes this process's signals and passes them on to the ranks. Other threads, if there
// are any, should have those signals blocked.
JobResult launch(const LaunchOptions& options);

}  // namespace pipewright
