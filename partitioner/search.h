// The search simulates candidates under one schedule, to find the best cuts, recomputation and cap on active
// microbatches.
//
// The method is rounds of annealing, which start in turn from the best candidate so far and from one far away. A
// candidate whose lower bound is too high is not simulated. The search stops when several rounds have found nothing, or
// the effort is spent. It is seeded and its effort is counted, not timed, so the result is reproducible. The result is
// not proven optimal.
#pragma once

#include <cstdint>
#include <utility>

#include "partitioner/estimate.h"

namespace pipewright {

struct Goal {
  double memory_weight = 0;
  int64_t memory_limit = 0;  // Zero means no limit.

  // These fields say what the search may change.
  bool cuts = true;
  bool recompute = false;
  int highest_cap = 0;  // Zero keeps the cap as it is.

  bool fits(const Estimate& estimate) const { return memory_limit == 0 || estimate.peak_bytes() <= memory_limit; }
  // The cost is a logarithm, so that a difference of 0.01 is about one percent. It ignores the memory limit.
  double cost(const Candidate& candidate, const Estimate& estimate) const;
};

// A candidate that does not fit loses to every one that does, and to any that needs less memory.
struct Found {
  Candidate candidate;
  Estimate estimate;

  // Returns whether this candidate is better than `other` by `margin`, which is in the units of Goal::cost.
  bool beats(const Found& other, const Goal& goal, double margin = 0) const;
};

// `effort` counts simulated actions, of about 25 ns each. The estimate of `start` must already be refined.
Found search(const Estimator& estimator, const Found& start, const Goal& goal, int64_t effort);

// Returns a start that may fit the limit. It recomputes on the ranks that are too full, under lower and lower caps.
Found squeeze(const Estimator& estimator, const Found& start, const Goal& goal);

}  // namespace pipewright
