#include "cli/splits.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <thread>

#include "partitioner/expectations.h"
#include "pipewright/error.h"
#include "proto/config.h"

namespace pipewright::cli {
namespace {

// The threads are limited because each planner holds tables as long as the trace.
constexpr unsigned kMostThreads = 8;

void try_to_plan(Split& split, const proto::Trace& trace, proto::Config config, const Cluster& cluster) {
  config.set_partitions(split.partitions);
  config.set_ddp(split.replicas > 1);
  config.set_microbatches(split.microbatches);
  try {
    split.plan = make_plan(trace, proto::resolve(config, cluster.ranks), cluster);
  } catch (const Error& error) {
    split.obstacle = error.what();
  }
}

}  // namespace

std::vector<Split> rank_splits(const proto::Trace& trace, const proto::Config& config, const Cluster& cluster,
                               int64_t microbatches) {
  std::vector<Split> splits;
  const int groups = cluster.ranks / std::max(config.tensor_parallel_degree(), 1);
  for (int partitions = 1; partitions <= groups; ++partitions) {
    if (groups % partitions != 0) continue;
    const int replicas = groups / partitions;
    const int64_t each = std::min<int64_t>((microbatches + replicas - 1) / replicas, INT32_MAX);
    splits.push_back({partitions, replicas, static_cast<int>(each)});
  }

  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::clamp(std::thread::hardware_concurrency(), 1U, kMostThreads));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < splits.size(); i = next++) try_to_plan(splits[i], trace, config, cluster);
    });
  }
  for (std::future<void>& worker : workers) worker.get();

  std::ranges::stable_sort(splits, {},
                           [](const Split& split) { return split.plan ? step_seconds(*split.plan) : INFINITY; });
  return splits;
}

}  // namespace pipewright::cli
