// These rules hold what Pipewright knows of particular operators. Each is defined once, in the table at the end of
// operators.cc. An operator that is not there still works: every rule has a default that is safe, if slower or less
// exact.
#pragma once

#include <ATen/core/stack.h>

#include <optional>

#include "ir/arithmetic.h"
#include "ir/axes.h"
#include "ir/graph.h"

namespace pipewright {

// A rule sees a node through this. The node has an operator and a result.
struct OperatorView {
  const Graph& graph;
  const Node& node;

  const TensorType& input(int position) const { return graph.type(node.inputs[position]); }
  const TensorType& result() const { return graph.type(node.result()); }
  const c10::IValue& argument(int position) const { return node.arguments[position]; }
  // Returns null if the operator has no argument of that name.
  const c10::IValue* argument_named(const char* name) const {
    const std::optional<int> position = node.op->handle.schema().argumentIndexWithName(name);
    return position ? &node.arguments[*position] : nullptr;
  }
};

// This says how an operator moves elements along the axes that its labels leave whole; see rows.h.
enum class Movement : uint8_t {
  kNone,
  kReshape,     // The elements keep their order.
  kCut,         // Each result is a range of the input along one axis.
  kJoin,        // The inputs are laid end to end along one axis.
  kTile,        // The whole input is repeated.
  kRepeatEach,  // Each element is repeated in place.
  kSelect,      // The result lists some elements, or their positions, in their order.
  kSort,
  kIndex,    // Index tensors pick along whole axes of the first input.
  kPut,      // Index tensors write along whole axes of the first input.
  kGather,   // An index tensor picks each element on its own.
  kScatter,  // An index tensor writes each element on its own.
  kPack,     // Sequences of several lengths are packed, or are run or unpacked in that form.
};

// This says in which of its floating-point inputs an operator is linear, apart from a constant. Every view is linear.
enum class Linearity : uint8_t {
  kNone,
  kInAll,    // It is linear in all of them together, as a sum is.
  kInEach,   // It is linear in each while the others are fixed, as a product is.
  kInFirst,  // It is linear in the first alone, as a quotient is.
};

struct OperatorDefinition {
  // This gives the results for arguments that are meta tensors. It is for the operators that have no meta kernel in a
  // LibTorch without Python. It throws if the arguments are not what it expects, and the real kernel then decides.
  Tensors (*shape)(const torch::jit::Stack& arguments) = nullptr;
  // This may list labels for optional inputs that the node lacks; see axes_of.
  std::optional<Axes> (*axes)(const OperatorView&) = nullptr;
  Arithmetic (*arithmetic)(const OperatorView&) = nullptr;
  // This gives the bytes that a plain copy would move in the time that the operator spends on memory, when its inputs
  // and outputs have `bytes`. By default it is those bytes.
  double (*traffic)(const OperatorView&, double bytes, bool fused) = nullptr;
  Linearity linearity = Linearity::kNone;
  Movement movement = Movement::kNone;
};

// The result lives as long as the process. OperatorInfo::definition holds it, so that nobody else need look it up.
const OperatorDefinition& find_definition(const OperatorInfo& op);

}  // namespace pipewright
