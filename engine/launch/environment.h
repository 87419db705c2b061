// What a launcher tells a process about its job.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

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

// Nothing if no launcher started this process.
std::optional<RankEnvironment> read_rank_environment();

}  // namespace pipewright
