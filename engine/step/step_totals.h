// What the replicas must know of each other's batches before a step can run.
#pragma once

#include <set>
#include <vector>

#include "engine/step/recorded_step.h"

namespace pipewright {

struct StepTotals {
  bool any_batch = false;
  int microbatches = 0;
  bool any_term = false;
  // By pool (see LossTerm).
  std::vector<double> weights;
  // Equal in all microbatches that have a loss, or their terms cannot be matched.
  std::set<int> pool_counts;
  // The pools that gradients start from.
  std::set<int> trained_pools;
  // By parameter: whether it gets a gradient.
  std::vector<bool> trained;
  std::set<int> changed_buffers;
  // The replica with the largest microbatch, which is the one to plan for.
  int largest = 0;
};

// Collective among the ranks of one partition. The result is the same on all.
StepTotals total_over_replicas(const ParameterStore& store, const RecordedStep& step,
                               const std::set<int>& changed_buffers);

}  // namespace pipewright
