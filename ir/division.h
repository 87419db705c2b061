// A Division says how tensor-parallel ranks share one node: which part of each input a rank takes, and what it makes.
//
// It follows from the operator's axes. All axes with the label of a split one are split alike. If the result has the
// label it is split too, and otherwise each rank makes one term of a sum. Reshapes and slices move a split by their
// sizes instead.
#pragma once

#include "ir/graph.h"

namespace pipewright {

struct Division {
  // These have an entry for each input and output. One without a split is whole.
  std::vector<std::optional<Split>> inputs;
  std::vector<std::optional<Split>> outputs;
  bool is_partial = false;    // The result is the sum of what the ranks make.
  std::optional<int> addend;  // Only one rank may add this input to a partial result.
  // For a node that slices the split axis, this has where each output begins on it.
  std::vector<int64_t> begins;
};

// Returns how the node runs on `ranks` ranks if that input is split so, or nothing if it needs the input whole.
std::optional<Division> divide(const Graph& graph, const Node& node, int input, const Split& split, int ranks);

// Returns where a node that takes slices begins each of them along an axis, or nothing if it does not slice that axis
// in steps of one.
std::optional<std::vector<int64_t>> slice_begins(const Graph& graph, const Node& node, int axis);

// Returns whether the node gives its input other sizes, and keeps its elements in order.
bool is_reshape(const Graph& graph, const Node& node);

}  // namespace pipewright
