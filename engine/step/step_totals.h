// The totals are what the replicas must know of each other's batches before a step can run.
#pragma once

#include <set>
#include <vector>

#include "engine/step/recorded_step.h"

namespace pipewright {

struct StepTotals {
  bool any_batch = false;
  int microbatches = 0;
  std::set<int> changed_buffers;
  // For each parameter, this says whether it gets a gradient.
  std::vector<bool> trained;
  SparseRows sparse_rows;
  bool has_draws = false;  // Only `verify` finds this out.
  // This replica has the largest microbatch, which is the one to plan for.
  int largest = 0;

  // The vector is indexed by replica. A replica without a loss has a part without rows.
  std::vector<Part> parts;
  bool any_term = false;
  bool any_trained_term = false;
  // Without a tail, the number of pools must be the same in all microbatches, or their terms cannot be matched.
  std::set<int> pool_counts;
  bool constants_differ = false;
  bool any_tail = false;
  bool needs_forwards = false;  // Some tail is not linear.
  // This is set if every replica runs the same synchronized batch norms, on one microbatch.
  bool synchronizes_norms = false;
  bool depends_on_microbatches = false;
  WarningsByTopic warnings;
};

// The call is collective among the ranks of one partition, and all get the same result.
StepTotals total_over_replicas(const ParameterStore& store, const RecordedStep& step,
                               const std::set<int>& changed_buffers);

}  // namespace pipewright
