// Axes says how the axes of an operator's result follow from those of its inputs, in the manner of an einsum.
//
// Each axis has a label. All axes with one label may be split together, and the operator run on the parts. If the
// result has the label, the parts' results are joined along it; otherwise they are summed. An input that lacks the
// label goes to every part as it is. So `linear` is "ab,cb->ac", and a softmax over the last axis is "a.->a.", where a
// dot is an axis that must stay whole.
#pragma once

#include <absl/container/inlined_vector.h>

#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace pipewright {

struct Axes {
  using Labels = absl::InlinedVector<int, 6>;
  static constexpr int kWhole = -1;

  std::vector<Labels> inputs;
  Labels result;
  // This input is added to the result, as a bias is, so only one part of a sum may get it.
  std::optional<int> addend;
};

// Returns nothing if all the node's axes must be taken to be whole, which is always right. That is so for an operator
// without a rule, and for one that has several results or writes through a view.
std::optional<Axes> axes_of(const Graph& graph, const Node& node);

std::string to_string(const Axes& axes);

}  // namespace pipewright
