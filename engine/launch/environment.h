// What a launcher tells a process about its job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace pipewright {

struct RankEnvironment {
  int rank;
  int size;
  int local_rank;
  int local_size;
  // A c10d::TCPStore that the launcher serves, so that it outlives every rank.
  std::string store_host;
  uint16_t store_port;
};

// Nothing if no launcher started this process. An Error if the variables are incomplete or malformed.
std::optional<RankEnvironment> read_rank_environment();

// This process's environment as NAME=value, changed so that a child reads `rank` from it.
std::vector<std::string> child_environment(const RankEnvironment& rank);

}  // namespace pipewright
