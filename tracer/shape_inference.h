// What an operator would return, without its inputs' contents.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "ir/graph.h"

namespace pipewright {

// A tensor argument, as inference sees it.
struct Operand {
  TensorType type;
  at::Tensor contents;  // undefined for an activation or a parameter
  bool written = false;
};

struct Inferred {
  struct Result {
    std::optional<TensorType> type;  // absent for an undefined tensor; a view's offset counts from its input's
    std::optional<int> view_of;      // the operand whose memory it shares
    bool same = false;               // it is that operand itself
    bool reinterprets = false;       // it sees that memory as another dtype, or conjugated
    at::Tensor known;                // see OperatorInfo::known_result
  };
  std::vector<c10::IValue> returns;  // with undefined tensors where the results go
  std::vector<Result> results;
  // By operand: the new type of an `out=` argument that the operator resized.
  absl::flat_hash_map<int, TensorType> resized;
};

// Tries, in this order: a shape rule, the operator's meta kernel, and its real kernel on zeros. Answers are remembered
// by the node's signature, in a cache of bounded size.
class ShapeInference {
 public:
  // Null if the operator fails on zeros: either the call is wrong, or only real contents will do.
  std::shared_ptr<const Inferred> infer(const Node& node, std::span<const Operand> operands);

  // Runs the operator for real. Every operand must have contents, and none is changed. Leaves the results in `stack`.
  static Inferred run(const Node& node, std::span<const Operand> operands, torch::jit::Stack& stack);

  // How often a real kernel had to run on full-sized zeros.
  int64_t real_runs() const { return real_runs_; }

 private:
  std::shared_ptr<const Inferred> work_out(const Node& node, std::span<const Operand> operands);

  // Two generations: when the young one is full, the old one goes, but for what was asked for since.
  absl::flat_hash_map<uint64_t, std::shared_ptr<const Inferred>> young_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<const Inferred>> old_;
  int64_t real_runs_ = 0;
};

uint64_t signature_of(const Node& node, std::span<const Operand> operands);

}  // namespace pipewright
