// The totals are what the replicas must know of each other's batches before a step can run.
#pragma once

#include <set>
#include <vector>

#include "engine/step/recorded_step.h"

namespace pipewright {

struct StepTotals {
  bool any_batch = false;
  int microbatches = 0;
  bool any_term = false;
  // This holds the total weight of each pool; see LossTerm.
  std::vector<double> weights;
  // The number of pools must be the same in all microbatches that have a loss, or their terms cannot be matched.
  std::set<int> pool_counts;
  // Gradients start from these pools.
  std::set<int> trained_pools;
  // For each parameter, this says whether it gets a gradient.
  std::vector<bool> trained;
  std::set<int> changed_buffers;
  // This replica has the largest microbatch, which is the one to plan for.
  int largest = 0;
};

// The call is collective among the ranks of one partition, and all get the same result.
StepTotals total_over_replicas(const ParameterStore& store, const RecordedStep& step,
                               const std::set<int>& changed_buffers);

}  // namespace pipewright
