// These functions estimate what a node costs for one microbatch.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace pipewright {

struct Times {
  double forward = 0;
  double backward_input = 0;
  double backward_weight = 0;

  Times& operator+=(const Times& other) {
    return *this = {forward + other.forward, backward_input + other.backward_input,
                    backward_weight + other.backward_weight};
  }
};

struct Cost {
  // Held lists what a node keeps from one of its parts until the next: inputs and outputs, by position, and the bytes
  // that it allocates itself.
  struct Held {
    std::vector<int> inputs;
    std::vector<int> outputs;
    int64_t bytes = 0;
  };

  Times seconds;
  Held kept;         // The node holds this after its forward.
  Held weight_kept;  // It holds this after its input gradients, if the weight gradient is deferred.
  // These are the most bytes that each part uses at once, besides its inputs, its outputs and what it holds.
  int64_t forward_scratch = 0;
  int64_t backward_scratch = 0;
  int64_t weight_scratch = 0;
};

// Computes the cost from FLOPs and bytes, at the fixed rates of a nominal core. It is the same on every machine, so
// plans are reproducible. Memory is only guessed: the node keeps its outputs.
Cost computed_cost(const Graph& graph, const Node& node);
std::vector<Cost> computed_costs(const Graph& graph, std::span<const Node* const> nodes);
// Computes the times of a kernel that does the node's arithmetic, on these inputs, in one pass over memory.
Times computed_times(const Graph& graph, const Node& node, std::span<const ValueId> inputs);
// Computes the time in which ranks on one machine exchange these bytes.
double computed_transfer_seconds(int64_t bytes);
// Computes the times of a row program with these counts of instructions in its forward and its backward.
Times computed_times_of_rows(const Graph& graph, std::span<const ValueId> inputs, std::span<const ValueId> outputs,
                             size_t forward, size_t backward);

}  // namespace pipewright
