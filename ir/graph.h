// A Graph records what one call of a step function did to everything that depends on a parameter.
//
// The graph is functional: a value never changes. An operator that writes in place takes the old contents of the whole
// memory that it writes to, and gives the new contents as another value; views of that memory are then taken afresh.
// So the graph may be cut anywhere, and no alias ever spans two ranks.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>
#include <absl/container/flat_hash_map.h>
#include <absl/container/inlined_vector.h>
#include <absl/functional/function_ref.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "ir/operator_info.h"
#include "tensors/split.h"

namespace pipewright {

using ValueId = int32_t;
using ValueIds = absl::InlinedVector<ValueId, 4>;
inline constexpr ValueId kNoValue = -1;
inline constexpr int32_t kNoNode = -1;
inline constexpr int32_t kNoRegion = -1;

struct Value {
  enum class Source : uint8_t {
    kNode,
    kKnown,      // Every rank computed the value while recording.
    kParameter,  // The value is one use of one parameter.
    kState,      // The value is a buffer that steps write activations to, as the previous microbatch left it.
    kGradient,   // The value is given to a RecordedFunction's backward.
  };
  Source source;
  // This numbers the node, known tensor, parameter or buffer. It is kNoNode if the node has been dropped, or belongs to
  // the backward of a RecordedFunction.
  int32_t index;
  int32_t ordinal = 0;  // The ordinal numbers the uses of a parameter.
  // The anchor is the latest parameter that the value depends on. Messages and reports use it.
  int32_t anchor = -1;
  TensorType type;
  // The pass mark_gradients sets this if the loss's gradient reaches the value.
  bool has_gradient = false;
};

class RowLiveness;
struct Kernel;
struct RecordedFunction;

struct Node {
  // A Slot says where a tensor goes among the arguments.
  struct Slot {
    int32_t argument;
    int32_t element;  // This is the position in a list, or -1 if the argument is not a list.
  };
  // Input `input` is the old contents of a memory, and output `output` the new. The operator gets a view of it.
  struct Write {
    int32_t input;
    int32_t output;
    std::optional<TensorType> view;  // If the view is absent, the operator gets the whole memory.
    bool detached;
  };

  // A node has exactly one of these three: an operator of LibTorch's, a torch::autograd::Function, or a fused kernel.
  const OperatorInfo* op = nullptr;
  std::shared_ptr<const RecordedFunction> function;
  std::shared_ptr<const Kernel> kernel;

  std::vector<c10::IValue> arguments;  // The tensors have been taken out of the arguments.
  absl::InlinedVector<Slot, 4> slots;  // There is one slot for each input.
  ValueIds inputs;
  // There is one output for each tensor that the operator returns, which is kNoValue if the tensor is not new. The
  // written memories follow.
  ValueIds outputs;
  std::vector<Write> writes;

  bool grad_mode = false;
  bool is_view = false;
  // If this is set, the input is a view that the previous node took, and this node reaches through it to the memory.
  bool reaches_through = false;
  // Autocast's casts are nodes of their own. This is set only where they are inside a composite or custom operator.
  std::optional<Autocast> autocast;
  // The draw is the node's number among the microbatch's random operators.
  std::optional<int32_t> draw;
  // If this is set, the node is a batch norm that takes its statistics over the rows of all replicas.
  bool spans_replicas = false;
  // The signature is equal for nodes that do the same work on inputs of the same types.
  uint64_t signature = 0;
  // The program has asked for the nodes of each region to be recomputed together, as with torch.utils.checkpoint.
  int32_t region = kNoRegion;

  bool is(std::string_view builtin) const { return op != nullptr && op->builtin == builtin; }
  // Returns whether the node exists only to fail, as does an assertion or the check that two tensors do differ.
  bool is_check() const { return outputs.empty(); }
  // Returns the first new tensor that the node makes, or else the memory that it writes to. It must have one.
  ValueId result() const {
    return *std::ranges::find_if(outputs, [](ValueId output) { return output != kNoValue; });
  }
  const std::string& name() const;
  // Returns the name that the user knows. For a kernel, that is the last of the operators that it replaces.
  const std::string& recorded_name() const;
  // Returns the position in `inputs` of the tensor given for an argument.
  std::optional<int> input_for(int argument) const;
  // Returns the first write that covers only part of its memory, or null.
  const Write* write_through_view() const;
  // Fills `arguments` and `slots` from a call's arguments, which it moves from, and hands each tensor to `visit`.
  void unbind(std::span<c10::IValue> given, absl::FunctionRef<void(const at::Tensor&, Slot)> visit);
  // Returns the arguments with `tensors` in their slots. Generators are left out, because the program's own would
  // differ between ranks; draws come from the keyed default one.
  torch::jit::Stack bind(std::span<const at::Tensor> tensors) const;
};

// A RecordedFunction holds the backward of a torch::autograd::Function. The forward is in the graph already, as
// operators without gradients.
// The node's inputs are those operators' results (one for each output), then the function's differentiable inputs,
// then whatever else the backward reads.
struct RecordedFunction {
  std::string name;
  std::vector<Node> backward;
  ValueIds output_gradients;  // `backward` is given one gradient for each output.
  ValueIds input_gradients;   // It leaves one gradient for each differentiable input.

  // A function that stands for a gradient hook records nothing, and calls the program when the gradients are there.
  struct Hook {
    int index;  // This is a place in the microbatch's list of hooks.
    int group;  // The hooks of one group run on one stage.
  };
  std::optional<Hook> hook;

  // Returns the inputs of its node that `input_gradients` belong to.
  std::span<const ValueId> differentiable_inputs(const Node& node) const {
    return std::span(node.inputs).subspan(node.outputs.size(), input_gradients.size());
  }
};

// A GradientHook takes the gradients of some activations, any of which may be undefined, and returns those that go on.
using GradientHook = std::function<Tensors(const Tensors&)>;

struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;  // Each node comes after those that produce its inputs.

  // The step needs these values from the graph. The loss terms are the loss as it was recorded, until they are replaced
  // by the values that the whole batch's loss is put together from.
  std::vector<ValueId> loss_terms;
  std::vector<ValueId> roots;  // The roots are the loss terms that gradients start from.
  std::map<std::string, ValueId> outputs;
  std::map<int, ValueId> states;  // This maps each buffer to what the microbatch leaves in it.

  // The digest is equal for graphs that differ only in the contents of known tensors.
  Digest structure;
  // A pass sets this, unless kernels are to compute their dead rows too; see live_rows.h.
  std::shared_ptr<const RowLiveness> liveness;
  // Under tensor parallelism, the graph is this rank's share. The values in `splits` are parts; see
  // passes/tensor_parallel.h.
  Share share;
  absl::flat_hash_map<ValueId, Split> splits;

  const TensorType& type(ValueId value) const { return values[value].type; }
  // Returns null unless the value is a part.
  const Split* split_of(ValueId value) const { return splits.contains(value) ? &splits.at(value) : nullptr; }
  // Returns the loss terms, the outputs and the states.
  std::vector<ValueId> results() const;
  int anchor(const Node& node) const;
  // Returns null unless a node of this graph makes the value.
  const Node* producer(ValueId value) const {
    const Value& made = values[value];
    return made.source == Value::Source::kNode && made.index != kNoNode ? &nodes[made.index] : nullptr;
  }
};

// Returns whether the node converts one floating-point tensor to another such dtype.
bool is_cast(const Graph& graph, const Node& node);

// Calls `visit` on each tensor in `value`, undefined ones too, and returns `value` with the results in their place.
c10::IValue map_tensors(const c10::IValue& value, absl::FunctionRef<at::Tensor(const at::Tensor&)> visit);
// Returns false for most arguments that hold no tensors, such as a list of sizes.
inline bool may_hold_tensors(const c10::IValue& argument) {
  return argument.isTensor() ||
         (argument.isList() && std::ranges::any_of(argument.toListRef(), &c10::IValue::isTensor));
}
// Returns the tensors in `values`, including undefined ones.
Tensors flatten_tensors(std::span<const c10::IValue> values);

}  // namespace pipewright
