// The cost model: what a trace's operators, values and parameters cost the stage that has them.
#pragma once

#include <span>
#include <vector>

#include "partitioner/cuts.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// The most microbatches whose activations each stage holds at once, in a step of `microbatches`.
std::vector<int> microbatches_in_flight(const proto::Plan& plan, int microbatches);

// One group for each of `anchors`, which lists the operators that use a parameter, each after its ancestors. With cuts
// that are contiguous in that list, Placement::assign puts an operator with the last anchor among itself and its
// ancestors, so that is its group. One with no such anchor is in the first.
//
// A stage costs (1 - memory_weight) * its share of the time + memory_weight * its share of the memory.
//   time    its operators, and the values and gradients that cross its two cuts; over the time of all operators
//   memory  the state of each parameter that it uses, once, and the bytes kept for its microbatches in flight; over
//           the same for the whole model at the mean of `in_flight`
std::vector<Group> weigh_groups(const proto::Trace& trace, std::span<const int> anchors, std::span<const int> in_flight,
                                double memory_weight);

// Fills in the stages of a plan whose parameters are placed, by assigning every operator as the engine will.
void describe_stages(const proto::Trace& trace, proto::Plan& plan);

}  // namespace pipewright
