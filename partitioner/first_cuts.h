// These functions give a search its start: an order of the anchors, and balanced cuts that keep the pins.
#pragma once

#include <span>
#include <vector>

#include "partitioner/chain.h"
#include "partitioner/cuts.h"
#include "partitioner/pins.h"
#include "proto/config.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Returns the orders of the anchors that are worth cutting into one stage a partition. The first is that of recording,
// as far as the pins allow. Throws an Error that names the modules if a pin cannot hold, or a stage would use no
// parameter.
//
// Pins may disagree with that order and still be legal, as when a branch that was recorded
// first is pinned last. So there are also the orders that put every operator as early, and as late, as they allow.
std::vector<std::vector<int>> orders_to_try(const proto::Trace& trace, const Pins& pins, int partitions);

// Returns find_cuts' result in the form of Candidate::cuts, or nullopt if the pins allow no cuts. A stage costs
// (1 - memory_weight) * its share of the time + memory_weight * its share of the memory.
//   time    its operators, and the values and gradients that cross its two cuts
//   memory  the state of each parameter that it uses, once, and the bytes kept for its microbatches in flight
std::optional<std::vector<int>> balance(const Chain& chain, std::span<const StagePlace> stages, double memory_weight);

// follow_pins makes the cuts for `auto_partition: false`. An operator without a pin goes to `default_partition`, or to
// its parameter's pin if it is a later use. It goes later if its inputs come from later. The function throws as
// orders_to_try does.
struct ManualCuts {
  std::vector<int> order;
  std::vector<int> cuts;
};
ManualCuts follow_pins(const proto::Trace& trace, const proto::Config& resolved, const Pins& pins);

}  // namespace pipewright
