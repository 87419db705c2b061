// Shape inference finds what an operator would return, without its inputs' contents.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ir/graph.h"

namespace pipewright {

// An Operand is a tensor argument, as inference sees it.
struct Operand {
  TensorType type;
  at::Tensor contents;  // The contents are undefined for an activation or a parameter.
  bool written = false;
};

struct Inferred {
  struct Result {
    std::optional<TensorType> type;  // An undefined tensor has no type. A view's offset counts from its input's.
    std::optional<int> view_of;      // The result shares this operand's memory.
    bool same = false;               // The result is that operand itself.
    bool reinterprets = false;       // The result sees that memory as another dtype, or conjugated.
    at::Tensor known;                // See OperatorInfo::known_result.
  };
  std::vector<c10::IValue> returns;  // These hold undefined tensors where the results go.
  std::vector<Result> results;
  // This maps each `out=` operand that the operator resized to its new type.
  absl::flat_hash_map<int, TensorType> resized;
  bool needs_autocast = false;  // The node's autocast may have an effect inside the operator.
};

// Inference tries, in this order, a shape rule, the operator's meta kernel, and its real kernel on zeros. Answers are
// remembered by the node's signature, in a cache of bounded size.
class ShapeInference {
 public:
  // Returns null if the operator fails on zeros: either the call is wrong, or only real contents will do.
  std::shared_ptr<const Inferred> infer(const Node& node, std::span<const Operand> operands);

  // Runs the operator for real. Every operand must have contents, and none is changed. Leaves the results in `stack`.
  static Inferred run(const Node& node, std::span<const Operand> operands, torch::jit::Stack& stack);

  // Returns how often a real kernel had to run on full-sized zeros.
  int64_t real_runs() const { return real_runs_; }

 private:
  std::shared_ptr<const Inferred> work_out(const Node& node, std::span<const Operand> operands);

  // The cache has two generations. When the young one is full, it replaces the old one. An old entry that is asked for
  // is copied to the young one, and so survives.
  absl::flat_hash_map<uint64_t, std::shared_ptr<const Inferred>> young_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<const Inferred>> old_;
  int64_t real_runs_ = 0;
};

// Returns whether the shapes of the node's results depend on the contents of its operands.
bool depends_on_contents(const Node& node, std::span<const Operand> operands);

uint64_t signature_of(const Node& node, std::span<const Operand> operands);

}  // namespace pipewright
