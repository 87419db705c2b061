#include "tracer/operator_call.h"

#include <absl/strings/str_cat.h>

#include <algorithm>

#include "pipewright/error.h"
#include "tracer/interception.h"

namespace pipewright {

OperatorCall::OperatorCall(const OperatorInfo& op, std::span<c10::IValue> arguments, std::optional<int> draw,
                           std::optional<Autocast> autocast, Recording& recording, Bindings& bindings)
    : recording_(recording), bindings_(bindings), op_(op) {
  node_.op = &op;
  node_.grad_mode = at::GradMode::is_enabled();
  node_.autocast = autocast;
  node_.draw = draw;
  if (const std::optional<uint64_t> region = current_region())
    node_.region = recording.regions.try_emplace(*region, recording.regions.size()).first->second;

  const std::span<const int> writes = op.written(arguments);
  node_.unbind(arguments, [&](const at::Tensor& tensor, Node::Slot slot) {
    add_operand(tensor, std::ranges::find(writes, slot.argument) != writes.end());
  });
  node_.signature = signature_of(node_, operands_);
}

void OperatorCall::span_replicas() {
  node_.spans_replicas = true;
  node_.signature = Digest(node_.signature).add(node_.spans_replicas).value();
}

void OperatorCall::add_operand(const at::Tensor& tensor, bool written) {
  const Binding binding = written ? bindings_.resolve_base(tensor) : bindings_.resolve(tensor);
  const Value& value = recording_.graph.values[binding.value];
  Operand operand{.type = TensorType::of(tensor), .written = written};
  if (binding.memory < 0) {
    operand.contents = recording_.known[value.index];
    operand.type.requires_grad = false;
  } else {
    operand.type.requires_grad |= value.type.requires_grad && !(written && binding.detached);
  }
  node_.inputs.push_back(binding.value);
  tensors_.push_back(tensor);
  bound_.push_back(binding);
  operands_.push_back(std::move(operand));
}

bool OperatorCall::writes() const { return std::ranges::any_of(operands_, &Operand::written); }

void OperatorCall::fill_contents(absl::FunctionRef<at::Tensor(ValueId)> read) {
  for (size_t i = 0; i < operands_.size(); ++i) {
    if (operands_[i].contents.defined()) continue;
    operands_[i].contents = read(operands_[i].written ? bindings_.resolve(tensors_[i]).value : node_.inputs[i]);
  }
}

torch::jit::Stack OperatorCall::finish(const Inferred& inferred) {
  if (!inferred.needs_autocast) node_.autocast.reset();
  OutputTypes types;
  node_.is_view = !inferred.results.empty() && !writes();
  for (const Inferred::Result& result : inferred.results) {
    std::optional<TensorType>& type = types.emplace_back(result.same ? std::nullopt : result.type);
    if (type && result.view_of) {
      const TensorType& input = operands_[*result.view_of].type;
      if (!result.reinterprets) type->offset += input.offset;
      // LibTorch says that a view made without gradients requires one, but none flows.
      type->requires_grad &= node_.grad_mode;
    }
    node_.is_view &= result.view_of.has_value();
  }
  absl::InlinedVector<bool, 4> moves;
  for (int i = 0; i < std::ssize(operands_); ++i) {
    if (operands_[i].written) moves.push_back(add_write(i, inferred, types));
  }

  ValueIds outputs(types.size(), kNoValue);
  if (types.empty() || std::ranges::any_of(types, [](const auto& type) { return type.has_value(); })) {
    const Node& node = recording_.builder().add_node(std::move(node_), types);
    outputs = node.outputs;
    for (size_t i = 0; i < node.writes.size(); ++i) {
      const Node::Write& write = node.writes[i];
      const int memory = bound_[write.input].memory;
      if (moves[i]) {
        bindings_.forbid(memory,
                         "a tensor is used after a gradient was attached to its memory through a detached alias, or "
                         "after out= resized an alias of it. Write to a clone() instead.");
        bindings_.rebind(tensors_[write.input], {outputs[write.output]});
      } else {
        bindings_.advance(tensors_[write.input], memory, outputs[write.output]);
      }
    }
  }

  torch::jit::Stack results;
  size_t next = 0;
  for (const c10::IValue& value : inferred.returns) {
    results.push_back(map_tensors(value, [&](const at::Tensor&) {
      const size_t i = next++;
      return result_tensor(inferred.results[i], outputs[i]);
    }));
  }
  return results;
}

bool OperatorCall::add_write(int operand, const Inferred& inferred, OutputTypes& outputs) {
  const Binding& binding = bound_[operand];
  const TensorType& target = operands_[operand].type;
  // Running statistics, the only writes that schemas omit, are never differentiated.
  const bool declared = op_.handle.schema().arguments()[node_.slots[operand].argument].alias_info() != nullptr;
  const bool gains_gradient =
      declared && node_.grad_mode && (at::isFloatingType(target.dtype) || at::isComplexType(target.dtype)) &&
      std::ranges::any_of(operands_, [](const Operand& other) { return other.type.requires_grad; });
  const auto resized = inferred.resized.find(operand);
  const bool moves = resized != inferred.resized.end() || (binding.detached && gains_gradient);

  if (const std::string* buffer = bindings_.buffer_name(binding.memory);
      buffer != nullptr && (moves || gains_gradient)) {
    throw Error(absl::StrCat("buffer '", *buffer, "' is ",
                             gains_gradient ? "given a value that requires a gradient. Write the value's detach(), or "
                                              "write under torch::NoGradGuard."
                                            : "resized. Register it with its final shape."));
  }

  Node::Write write{
      .input = operand, .output = static_cast<int>(outputs.size()), .detached = binding.detached && !moves};
  TensorType contents = recording_.graph.type(binding.value);
  if (moves) {
    node_.inputs[operand] = bindings_.resolve(tensors_[operand]).value;
    contents = resized != inferred.resized.end() ? resized->second : target;
  } else if (!target.same_view(contents)) {
    write.view = target;
    write.view->offset -= contents.offset;
  }
  contents.requires_grad |= gains_gradient;

  const auto earlier = std::ranges::find_if(
      node_.writes, [&](const Node::Write& other) { return bound_[other.input].memory == binding.memory; });
  if (earlier != node_.writes.end()) {
    write.output = earlier->output;
  } else {
    outputs.emplace_back(std::move(contents));
  }
  node_.writes.push_back(std::move(write));
  return moves;
}

at::Tensor OperatorCall::result_tensor(const Inferred::Result& result, ValueId value) {
  if (!result.type) return result.known;
  if (result.same) return tensors_[*result.view_of];
  if (!result.view_of || bound_[*result.view_of].memory < 0) return bindings_.add_placeholder({value}, &op_);

  const Operand& operand = operands_[*result.view_of];
  Binding binding = bound_[*result.view_of];
  binding.value = value;
  binding.reinterprets |= result.reinterprets;
  binding.detached |= op_.builtin == "detach" || !at::GradMode::is_enabled() ||
                      (operand.type.requires_grad && !result.type->requires_grad);
  return bindings_.add_placeholder(binding, &op_, tensors_[*result.view_of]);
}

}  // namespace pipewright
