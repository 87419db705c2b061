#pragma once

#include <string>
#include <vector>

namespace pipewright {

struct LaunchOptions {
  int ranks = 1;  // This many ranks start on this machine.
  // The program comes first, then its arguments. "/proc/self/exe" names this very program.
  std::vector<std::string> command;
  // After a failure all ranks are started again, up to this many times.
  int max_restarts = 0;
  // After a signal, ranks have this long to save.
  double grace_seconds = 30;

  // These options are for several machines. Each runs a launcher with the same options, except for its `node_rank`.
  int nodes = 1;
  int node_rank = 0;
  std::string rendezvous{};  // The address is node 0's, written HOST:PORT.
  std::string interface{};   // The default is the network interface that leads to node 0.
};

// Starts the ranks as new processes, never by forking, so this one may have used threads and tensors. Returns when all
// have ended, or throws an Error with the first failure. No rank outlives this process.
void launch(const LaunchOptions& options);

}  // namespace pipewright
