#pragma once

#include <cstdint>
#include <vector>

#include "proto/config.pb.h"

namespace pipewright {

// A cluster is the ranks that a plan is made for.
struct Cluster {
  int ranks;
  // The vector gives the number of each rank's machine. If it is empty, all ranks share one.
  std::vector<int> machines{};
  // A rank has this much memory. Zero means any amount.
  int64_t memory_bytes = 0;
  // If this is false, the plan is for forwards only.
  bool training = true;
  // This is set if the memory is that of a GPU which no other rank shares.
  bool uses_nccl = false;

  // Returns what a rank's tensors may take: the config's `memory_limit`, or else all that is left for them.
  int64_t memory_limit(const proto::Config& resolved) const;
};

// This is an estimate, not a measurement. NCCL's buffers vary with its version, its channels and the links.
inline constexpr int64_t kCommunicatorBytes = int64_t{256} << 20;

// Returns how many communicators the busiest rank is expected to make. There is no plan yet, so this assumes that a
// rank exchanges activations with its two neighbours alone, and has tied parameters with one set of partitions.
int expected_communicators(const proto::Config& resolved, int ranks, bool several_machines);

}  // namespace pipewright
