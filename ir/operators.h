// These rules hold what Pipewright knows of particular operators. Each is defined once, in the table at the end of
// operators.cc. An operator that is not there still works: every rule has a default that is safe, if slower or less
// exact.
#pragma once

#include <ATen/core/stack.h>

#include <optional>

#include "ir/axes.h"
#include "ir/graph.h"

namespace pipewright {

// A rule sees a node through this. The node has an operator and a result.
struct OperatorView {
  const Graph& graph;
  const Node& node;

  const TensorType& input(int position) const { return graph.type(node.inputs[position]); }
  // This is the first tensor that the operator returns, or the memory that it writes to if that is not new.
  const TensorType& result() const {
    return graph.type(node.outputs[0] != kNoValue ? node.outputs[0] : node.outputs.back());
  }
  const c10::IValue& argument(int position) const { return node.arguments[position]; }
};

// This says what autocast does to an operator's floating-point inputs before it runs.
enum class Precision : uint8_t {
  kAsGiven,
  kReduced,  // They are cast to the 16-bit dtype.
  kFull,     // They are cast to fp32.
  kWidest,   // They are cast to fp32 if any of them is.
  kVaries,   // The dtypes depend on the kernel that LibTorch picks, so only running it tells.
};

struct OperatorDefinition {
  // This gives the results for arguments that are meta tensors. It is for the operators that have no meta kernel in a
  // LibTorch without Python. It throws if the arguments are not what it expects, and the real kernel then decides.
  Tensors (*shape)(const torch::jit::Stack& arguments) = nullptr;
  // This may list labels for optional inputs that the node lacks; see axes_of.
  std::optional<Axes> (*axes)(const OperatorView&) = nullptr;
  // This counts the operations of the forward that belong to matrix products.
  double (*flops)(const OperatorView&) = nullptr;
  // This gives the bytes that a plain copy would move in the time that the operator spends on memory, when its inputs
  // and outputs have `bytes`. By default it is those bytes.
  double (*traffic)(const OperatorView&, double bytes, bool fused) = nullptr;
  Precision precision = Precision::kAsGiven;
};

// The result lives as long as the process. OperatorInfo::definition holds it, so that nobody else need look it up.
const OperatorDefinition& find_definition(const OperatorInfo& op);

}  // namespace pipewright
