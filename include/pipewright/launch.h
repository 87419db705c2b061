#pragma once

#include <string>
#include <vector>

namespace pipewright {

struct LaunchOptions {
  int ranks = 1;                     // on this machine
  std::vector<std::string> command;  // the program, then its arguments; "/proc/self/exe" is this very program
  // How often all ranks are started again after a failure.
  int max_restarts = 0;
  // How long ranks have to save, after a signal.
  double grace_seconds = 30;

  // For several machines. Each runs a launcher with the same options, but for its `node_rank`.
  int nodes = 1;
  int node_rank = 0;
  std::string rendezvous{};  // HOST:PORT of node 0
  std::string interface{};   // by default, the one that leads there
};

// Starts the ranks as new processes, never by forking, so this one may have used threads and tensors. Returns when all
// have ended, or throws an Error with the first failure. No rank outlives this process.
void launch(const LaunchOptions& options);

}  // namespace pipewright
