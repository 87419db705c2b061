// Cuts a row of groups into stages, so that the costliest stage costs as little as it can. Numbers only.
//
// Method: bisection on that cost. A pass asks, stage by stage, where the stage can end within the limit, given where
// the one before could. Growing a stage can make it cheaper, by reaching a narrower cut, so a greedy pass would not do.
// Cost: one pass for each bit of the total cost, each in nearly O((groups + repeats) * stages); groups * stages bytes.
// Optimal among all contiguous cuts that keep the pins and leave no stage empty.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace pipewright {

// An integer, so that sums are exact in any order. Never negative, and the sum of all stays below 2^60.
using CutCost = int64_t;

// What cannot be cut, and what it adds to the cost of the stage that takes it.
struct OperatorGroup {
  // Something that the earlier group `previous` also needs: free if both are in one stage.
  struct Repeat {
    int previous;
    CutCost cost;
  };

  CutCost work = 0;
  CutCost kept = 0;  // for each microbatch in flight
  CutCost cut = 0;   // if a stage begins here, for that stage and for the one before; zero for the first group
  std::vector<Repeat> repeats;
  std::optional<int> pin;  // the partition that it must be on
};

struct StagePlace {
  int partition;
  int in_flight;  // about how many microbatches it will hold
};

struct Cuts {
  std::vector<int> stages;  // by group
  CutCost bottleneck;
};

// Of the optimal cuts, it favours those that leave the other stages even. Nothing if some stage would be empty.
std::optional<Cuts> find_cuts(std::span<const OperatorGroup> groups, std::span<const StagePlace> places);

}  // namespace pipewright
