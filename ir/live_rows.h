// This analysis finds which rows of each value can affect a step's results. A row is all of the last axis.
//
// It walks the graph backwards from the results. An ignored label, a zero in a mask, a slice and an index leave rows
// out; attention needs the keys that its live queries see; and any other operator needs the rows that its axes say. So
// an unlabelled token is dead in the head, and padding that no live token attends to is dead everywhere.
//
// The graph keeps its shapes. A kernel may fill its dead rows with any finite numbers, and their gradient is zero.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <vector>

#include "ir/axes.h"
#include "ir/kernel.h"

namespace pipewright {

struct LiveRows {
  // For a value of which enough is dead to pay for gathering the rest, this has the rising numbers of the rows to
  // compute. They include a few dead ones, so that their count takes few different values, and is never zero.
  absl::flat_hash_map<ValueId, at::Tensor> lists;
  // The key is the first result of a kernel that takes flags; see Kernel::Call.
  absl::flat_hash_map<ValueId, at::Tensor> flags;
  // The key is the result of an attention. A mask with padding on the right, for one, is causal for all live queries.
  absl::flat_hash_map<ValueId, MaskForm> mask_forms;
};

class RowLiveness {
 public:
  // The graph has operators only, and no dead nodes. Rows are skipped only if at least that share of them is dead.
  RowLiveness(Graph graph, double least_share);

  // Returns what the kernels of `fused` ask for. That is a later form of the same graph.
  LiveRows find(const Graph& fused, std::span<const at::Tensor> known) const;

 private:
  class Walk;

  Graph graph_;
  double least_share_;
  // These are indexed by node. A node without axes needs all of its inputs, unless the walk has a rule for it.
  std::vector<bool> is_total_;
  std::vector<std::optional<Axes>> axes_;
};

}  // namespace pipewright
