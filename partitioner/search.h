// Looks for the best cuts, recomputation and cap under one schedule, by simulating candidates.
//
// Method: rounds of annealing, which start in turn from the best candidate so far and from one far away. A candidate
// whose lower bound is too high is not simulated. It stops when several rounds have found nothing, or the effort is
// spent. It is seeded and its effort is counted, not timed, so the result is reproducible. It is not proven optimal.
#pragma once

#include <cstdint>
#include <utility>

#include "partitioner/estimate.h"

namespace pipewright {

struct Goal {
  double memory_weight = 0;
  int64_t memory_limit = 0;  // 0: none

  // What may change.
  bool cuts = true;
  bool recompute = false;
  int highest_cap = 0;  // 0: the cap stays

  bool fits(const Estimate& estimate) const { return memory_limit == 0 || estimate.peak_bytes() <= memory_limit; }
  // A logarithm, so that a difference of 0.01 is about one percent. It leaves the limit out.
  double cost(const Candidate& candidate, const Estimate& estimate) const;
};

// What does not fit loses to all that does, and to what needs less.
struct Found {
  Candidate candidate;
  Estimate estimate;

  // By `margin`, in the units of Goal::cost.
  bool beats(const Found& other, const Goal& goal, double margin = 0) const;
};

// `effort` counts simulated actions, of about 25 ns each. The estimate of `start` is a refined one.
Found search(const Estimator& estimator, const Found& start, const Goal& goal, int64_t effort);

// A start that may fit the limit: it recomputes on the ranks that are too full, under lower and lower caps.
Found squeeze(const Estimator& estimator, const Found& start, const Goal& goal);

}  // namespace pipewright
