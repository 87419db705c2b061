// These functions count what a node costs for one microbatch. A hardware profile later turns the counts into seconds.
#pragma once

#include <vector>

#include "ir/arithmetic.h"
#include "ir/graph.h"

namespace pipewright {

struct Times {
  double forward = 0;
  double backward_input = 0;
  double backward_weight = 0;
};

// A task is the work of one kernel.
struct Task {
  double bytes = 0;     // It reads and writes this much memory.
  double elements = 0;  // A fused kernel applies an operator this many times to an element that it has loaded.
  Arithmetic arithmetic;
  at::ScalarType dtype = at::kFloat;
};

struct Tasks {
  std::vector<Task> forward;
  std::vector<Task> backward_input;
  std::vector<Task> backward_weight;
  // Tensor-parallel ranks gather or scatter tensors of these sizes.
  int64_t forward_exchanged_bytes = 0;
  int64_t backward_exchanged_bytes = 0;

  Tasks& operator+=(const Tasks& other);
  // Call this for a node whose backward is in one piece, so that the weights' share of it cannot be deferred.
  void join_backwards();
};

struct Cost {
  // Held lists what a node keeps from one of its parts until the next: inputs and outputs, by position, and the bytes
  // that it allocates itself.
  struct Held {
    std::vector<int> inputs;
    std::vector<int> outputs;
    int64_t bytes = 0;
  };

  Tasks tasks;
  Held kept;         // The node holds this after its forward.
  Held weight_kept;  // It holds this after its input gradients, if the weight gradient is deferred.
  // These are the most bytes that each part uses at once, besides its inputs, its outputs and what it holds.
  int64_t forward_scratch = 0;
  int64_t backward_scratch = 0;
  int64_t weight_scratch = 0;
  Times seconds;  // These are zero unless the node was timed.
};

// Memory is only guessed here: the node keeps its outputs, and if it has arithmetic or is a kernel, its inputs too.
Cost counted_cost(const Graph& graph, const Node& node);
std::vector<Cost> counted_costs(const Graph& graph, std::span<const Node* const> nodes);

// Counts the tasks of a kernel that does the node's arithmetic, on these inputs, in one pass over memory.
Tasks fused_tasks(const Graph& graph, const Node& node, std::span<const ValueId> inputs);

// Counts the tasks of a row program with these numbers of instructions in its forward and its backward.
Tasks row_tasks(const Graph& graph, std::span<const ValueId> inputs, std::span<const ValueId> outputs, size_t forward,
                size_t backward);

}  // namespace pipewright
