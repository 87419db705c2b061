// These functions give each rank a GPU. A launcher may show each rank GPUs of its own, numbered from 0, as Slurm does
// under --gpus-per-task or --gpu-bind. So an index means nothing to another rank, and the ranks compare identities.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engine/transport/job.h"

namespace pipewright {

struct VisibleGpus {
  int local_rank;
  std::vector<std::string> identities;  // They are in the order of this rank's indices.
};

// Returns each rank's index among its own GPUs, or nothing for a rank that sees none. The busiest GPU gets as few ranks
// as is possible. If a machine's ranks all see the same GPUs, local rank N takes GPU N, and further ones go round.
//
// The method is bipartite matching by augmenting paths, with room for one more rank on each GPU in every round. For a
// machine with R ranks and G GPUs, a round takes O(R * R * G) look-ups.
std::vector<std::optional<int>> assign_gpus(const std::vector<VisibleGpus>& ranks);

// Returns this rank's part of assign_gpus. The call is collective, and every call gives the same answer.
std::optional<int> choose_gpu(Job& job);

// Takes each rank's GPU, as text that differs between GPUs. Returns a warning if any two ranks have the same.
std::optional<std::string> warning_of_shared_gpus(const std::vector<std::string>& gpus);

}  // namespace pipewright
