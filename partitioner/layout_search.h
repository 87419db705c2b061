// The layout search compares ways to spread one step over a cluster. The result is the same in every process.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "partitioner/planner.h"

namespace pipewright {

struct Option {
  // These are the settings that were given, with all that makes up this layout, and without layout=auto.
  proto::Config config;
  int replicas;
  std::optional<proto::Plan> plan;
  std::string obstacle;  // If there is no plan, this says why.
};

// Both return the fastest option first, and those without a plan last. They throw an Error if the trace lacks the size
// of microbatch or the tensor-parallel degree that the config asks for.

// Plans each split of the ranks into partitions and replicas, for the same microbatches in all.
std::vector<Option> rank_splits(proto::Trace trace, const proto::Config& config, const Cluster& cluster);

// Sketches every layout that keeps what the config sets, and plans the most promising ones. Where more microbatches or
// replicas would change the step's result, only the config can ask for them.
std::vector<Option> rank_layouts(proto::Trace trace, const proto::Config& config, const Cluster& cluster);

}  // namespace pipewright
