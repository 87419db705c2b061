// What there is to schedule in one step.
#pragma once

#include <span>
#include <vector>

#include "scheduler/schedule.h"

namespace pipewright {

class Workload {
 public:
  struct Stage {
    int rank;
    // Expected seconds, for one microbatch.
    double forward;
    double backward_input;
    double backward_weight;
  };

  // The links may come in any order, and more than once.
  Workload(int ranks, std::vector<Stage> stages, std::span<const Link> links, int microbatches);

  int ranks() const { return ranks_; }
  int stages() const { return static_cast<int>(stages_.size()); }
  int microbatches() const { return microbatches_; }
  int rank_of(int stage) const { return stages_[stage].rank; }

  // The rest take a forward or a backward.
  double seconds(const Action& action) const;
  // The other stages whose action of the same kind and microbatch it needs, and those that need it. Nearest first.
  std::span<const int> producers(const Action& action) const;
  std::span<const int> consumers(const Action& action) const;

 private:
  int ranks_;
  int microbatches_;
  std::vector<Stage> stages_;
  std::vector<std::vector<int>> earlier_;  // by stage: those that it has a link from
  std::vector<std::vector<int>> later_;    // by stage: those that it has a link to
};

}  // namespace pipewright
