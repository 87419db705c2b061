// This file says how each operator that can be part of a row program is written in the program's instructions.
#pragma once

#include <absl/container/flat_hash_map.h>

#include "ir/graph.h"
#include "kernels/row_function.h"
#include "kernels/rows/builder.h"

namespace pipewright {

// Returns the name under which a config can skip the operator, such as "norm", or else "row_programs". Returns nothing
// if the node, with its arguments and types, cannot be part of a row program.
std::optional<std::string_view> row_rewrite_of(const Graph& graph, const Node& node);

// A RowLowering makes one program of some nodes.
class RowLowering {
 public:
  RowLowering(const Graph& graph, kernels::RowSpace space) : graph_(graph), space_(std::move(space)) {}

  // Nodes come in the graph's order. The result is false if the node cannot be lowered, and the program is then spoilt.
  bool add(const Node& node);
  // Lets `value` stand for the same rows as `source`.
  void alias(ValueId value, ValueId source);
  kernels::rows::Program finish(std::span<const ValueId> outputs);

  // These are the values that the nodes read but do not make, in the order of the program's inputs.
  const ValueIds& inputs() const { return inputs_; }
  // There is one draw for each of the program's seeds.
  const std::vector<int>& draws() const { return draws_; }

  class Operands;

 private:
  kernels::rows::Row row_of(ValueId value);

  const Graph& graph_;
  kernels::RowSpace space_;
  kernels::rows::Builder builder_;
  absl::flat_hash_map<ValueId, kernels::rows::Row> rows_;
  ValueIds inputs_;
  std::vector<int> draws_;
};

}  // namespace pipewright
