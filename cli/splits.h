// A split is one way to divide a cluster's ranks into partitions times replicas.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "partitioner/planner.h"

namespace pipewright::cli {

struct Split {
  int partitions;
  int replicas;
  int microbatches;  // Each replica runs this many.
  std::optional<proto::Plan> plan;
  std::string obstacle;  // If there is no plan, this says why.
};

// Plans each split under `config`, sharing a step's `microbatches` among its replicas. The fastest comes first, and
// those that are impossible last.
std::vector<Split> rank_splits(const proto::Trace& trace, const proto::Config& config, const Cluster& cluster,
                               int64_t microbatches);

}  // namespace pipewright::cli
