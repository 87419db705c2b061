// find_cuts cuts a row of groups into stages, so that the costliest stage costs as little as it can. It sees only
// numbers.
//
// The method is bisection on that cost. A pass asks, stage by stage, where the stage can end within the limit, given
// where the one before could. Growing a stage can make it cheaper, by reaching a narrower cut, so a greedy pass would
// not do. There is one pass for each bit of the total cost, each in nearly O((groups + repeats) * stages), and the
// memory is groups * stages bytes. The result is optimal among all contiguous cuts that keep the pins and leave no
// stage empty.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace pipewright {

// A cost is an integer, so that sums are exact in any order. It is never negative, and the sum of all stays below 2^60.
using CutCost = int64_t;

// A group of operators cannot be cut. Its fields say what it adds to the cost of the stage that takes it.
struct OperatorGroup {
  // A repeat is something that the earlier group `previous` also needs. It is free if both are in one stage.
  struct Repeat {
    int previous;
    CutCost cost;
  };

  CutCost work = 0;
  CutCost kept = 0;  // A stage pays this for each microbatch in flight.
  CutCost cut = 0;   // If a stage begins here, it and the stage before both pay this. It is zero for the first group.
  std::vector<Repeat> repeats;
  std::optional<int> pin;  // A pinned group must be on this partition.
};

struct StagePlace {
  int partition;
  int in_flight;  // The stage will hold about this many microbatches.
};

struct Cuts {
  std::vector<int> stages;  // The vector is indexed by group.
  CutCost bottleneck;
};

// Of the optimal cuts, favours those that leave the other stages even. Returns nullopt if some stage would be empty.
std::optional<Cuts> find_cuts(std::span<const OperatorGroup> groups, std::span<const StagePlace> places);

}  // namespace pipewright
