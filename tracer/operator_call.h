#pragma once

#include <absl/functional/function_ref.h>

#include <optional>
#include <span>

#include "tracer/bindings.h"
#include "tracer/recording.h"
#include "tracer/shape_inference.h"

namespace pipewright {

// An OperatorCall is one call of an operator on unknown tensors, on its way to becoming a node.
class OperatorCall {
 public:
  // The constructor moves from `arguments`.
  OperatorCall(const OperatorInfo& op, std::span<c10::IValue> arguments, std::optional<int> draw,
               std::optional<Autocast> autocast, Recording& recording, Bindings& bindings);

  const Node& node() const { return node_; }
  std::span<const Operand> operands() const { return operands_; }
  bool writes() const;
  // Marks a batch norm as one that takes its statistics over all replicas.
  void span_replicas();

  // Gives contents to the operands that have none.
  void fill_contents(absl::FunctionRef<at::Tensor(ValueId)> read);
  // Adds the node, unless the operator only hands back its inputs. Returns what the program gets.
  torch::jit::Stack finish(const Inferred& inferred);

 private:
  using OutputTypes = absl::InlinedVector<std::optional<TensorType>, 2>;

  void add_operand(const at::Tensor& tensor, bool written);
  // Returns whether the tensor leaves its memory for a new one.
  bool add_write(int operand, const Inferred& inferred, OutputTypes& outputs);
  at::Tensor result_tensor(const Inferred::Result& result, ValueId value);

  Recording& recording_;
  Bindings& bindings_;
  const OperatorInfo& op_;
  Node node_;
  // These three are indexed by operand.
  Tensors tensors_;
  absl::InlinedVector<Binding, 4> bound_;
  absl::InlinedVector<Operand, 4> operands_;
};

}  // namespace pipewright
