// A Matcher is what the fusion rules see of a graph. The rules match operators, never a particular model.
#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "ir/graph.h"
#include "ir/kernel.h"

namespace pipewright {

class Matcher {
 public:
  // The graph must have no dead nodes. Unless `may_draw`, random operators must stay as they are.
  Matcher(const Graph& graph, bool may_draw);

  const Graph& graph() const { return graph_; }
  const TensorType& type(ValueId value) const { return graph_.type(value); }
  bool may_draw() const { return may_draw_; }

  // Returns the operator node that makes `value` if it runs in the same grad mode as `user`, and null otherwise.
  const Node* before(const Node& user, ValueId value) const;
  // Works like `before`, but only if nothing else uses the value, so that a kernel for both nodes need not keep it.
  const Node* only_for(const Node& user, ValueId value) const;

  bool has_one_use(ValueId value) const { return uses_[value] == 1; }

  // Returns whether all the values are strided, not empty, and of this dtype.
  bool all_are(std::span<const ValueId> values, at::ScalarType dtype) const;
  // Returns whether the node is a + b, or a += b, of two tensors of any dtypes.
  bool is_sum(const Node& node) const;

 private:
  const Graph& graph_;
  std::vector<int> uses_;  // The vector is indexed by value.
  bool may_draw_;
};

// Returns whether `node` is this operator, or its in-place form on the whole of its first input. `node` may be null.
bool applies(const Node* node, std::string_view builtin);
// A gradient passes through a write that autograd does not see, but it would stop at a kernel.
bool hides_write(const Graph& graph, const Node& node);
// Returns the result of a node that `applies` an operator.
inline ValueId result_of(const Node& node) { return node.outputs.back(); }

// A Rewrite takes the place of the node that a rule matched, and gives its result.
struct Rewrite {
  ValueIds inputs;
  Kernel kernel;
  // A kernel may also give outputs of an earlier node. It then runs in that node's place, and lists all that it gives.
  const Node* place = nullptr;
  ValueIds outputs;
};

// A rule looks back from the last node of its pattern. What it passes over is dropped, unless something else needs it.
using Rule = std::optional<Rewrite>(const Matcher& matcher, const Node& node);

// These rules are in vocabulary_rules.cc.
Rule match_cross_entropy;
Rule match_embedding;
// With a split, the rank has only some rows of the table, and gives zeros for the others.
Kernel embedding_kernel(const Graph& graph, const Node& node, const std::optional<Split>& split);
// These rules are in image_rules.cc.
Rule match_convolution;
Rule match_batch_norm;
// These rules are in attention_rules.cc.
Rule match_attention;
Rule match_gpu_attention;

}  // namespace pipewright
