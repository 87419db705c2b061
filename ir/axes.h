// Axes says how the axes of an operator's result follow from those of its inputs, in the manner of an einsum.
//
// Each axis has a label. All axes with one label may be split together, and the operator run on the parts. If the
// result has the label, the parts' results are joined along it; otherwise they are combined, by default in a sum. An
// input that lacks the label goes to every part as it is. So `linear` is "ab,cb->ac", and a softmax over the last axis
// is "a.->a.", where a dot is an axis that must stay whole.
#pragma once

#include <absl/container/inlined_vector.h>

#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace pipewright {

// A Combiner says how the results of a reduction over parts give the result over the whole.
struct Combiner {
  // A mean is weighted by the number of terms in each part. A variance takes more than the parts' results: it needs the
  // moments of their inputs.
  enum class Kind : uint8_t { kSum, kMean, kNorm, kLogSumExp, kMax, kMin, kProduct, kVariance };
  Kind kind = Kind::kSum;
  double order = 0;  // This is the order of a norm.

  bool is_linear() const { return kind == Kind::kSum || kind == Kind::kMean; }
  bool needs_inputs() const { return kind == Kind::kVariance; }
  bool operator==(const Combiner&) const = default;
};

struct Axes {
  using Labels = absl::InlinedVector<int, 6>;
  static constexpr int kWhole = -1;

  std::vector<Labels> inputs;
  Labels result;
  // This input is added to the result, as a bias is, so only one part of a sum may get it.
  std::optional<int> addend;
  Combiner combiner;
  // The results after the first have these labels, or else those of the first.
  std::optional<Labels> later_results;
  // This input lists the items of all rows end to end, so it is split with the rows although no label can say so.
  std::optional<int> packed;
};

// Returns nothing if all the node's axes must be taken to be whole, which is always right. That is so for an operator
// without a rule, and for one that writes through a view.
std::optional<Axes> axes_of(const Graph& graph, const Node& node);

std::string to_string(const Axes& axes);

}  // namespace pipewright
