// A SplitFlow follows the splits of parameters forwards through a recorded graph, and picks how each node is divided.
//
// A value is whole on every rank, split, or partial: a sum of which each rank has one term. A node follows the split of
// its weight, or else of an activation. A partial value is scattered by tokens where it can be, which splits the norms
// and residual sums between the products, as Megatron's sequence parallelism does.
#pragma once

#include "ir/division.h"

namespace pipewright {

class SplitFlow {
 public:
  struct State {
    std::optional<Split> split;
    bool is_partial = false;
    bool is_weight = false;  // The value depends on parameters alone.
  };

  SplitFlow(const Graph& graph, int ranks);

  State& operator[](ValueId value) { return states_[value]; }
  const State& operator[](ValueId value) const { return states_[value]; }

  // Returns nothing if the node is to run whole.
  std::optional<Division> choose(const Node& node) const;
  // Sets the states of the node's outputs.
  void pass(const Node& node, const std::optional<Division>& division);

 private:
  std::optional<Split> by_tokens(ValueId value) const;

  const Graph& graph_;
  int ranks_;
  std::vector<State> states_;
};

}  // namespace pipewright
