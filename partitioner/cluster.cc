#include "partitioner/cluster.h"

#include <algorithm>
#include <functional>

#include "proto/units.h"

namespace pipewright {

// On a GPU, the allocator's slack takes a tenth, and the process's context and NCCL's buffers take their part.
int64_t Cluster::memory_limit(const proto::Config& resolved) const {
  constexpr int64_t kContextBytes = int64_t{1} << 30;
  if (const std::optional<int64_t> limit = proto::parse_bytes(resolved.memory_limit())) return *limit;
  if (resolved.device() != proto::Config::GPU) return memory_bytes;
  const bool several_machines = std::ranges::adjacent_find(machines, std::not_equal_to()) != machines.end();
  const int communicators = uses_nccl ? expected_communicators(resolved, ranks, several_machines) : 0;
  return std::max(memory_bytes / 10 * 9 - kContextBytes - communicators * kCommunicatorBytes, memory_bytes / 2);
}

// A group has one communicator for its collectives, and two for each peer.
int expected_communicators(const proto::Config& resolved, int ranks, bool several_machines) {
  const int partitions = resolved.partitions();
  const int pipeline = partitions > 1 ? 1 + 2 * std::min(partitions - 1, 2) : 0;
  const int tied_parameters = partitions > 1 ? 1 : 0;
  // Split and whole parameters have groups of their own for their gradients, beside the group that gathers.
  const int kinds =
      (resolved.tensor_parallel_degree() > 1 ? 2 : 1) * (resolved.sharded_data_parallel_degree() > 1 ? 2 : 1);
  const int replicas = ranks > partitions ? kinds + kinds / 2 : 0;
  // A link within a machine and one between two are timed, each in a group of its two ends.
  const int timed_links = resolved.trace_execution_times() ? std::min(ranks - 1, several_machines ? 2 : 1) : 0;
  return pipeline + tied_parameters + replicas + 3 * timed_links;
}

}  // namespace pipewright
