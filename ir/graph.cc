#include "ir/graph.h"

#include "ir/kernel.h"

namespace pipewright {

const std::string& Node::name() const { return op != nullptr ? op->name : kernel ? kernel->name : function->name; }

const std::string& Node::recorded_name() const { return kernel ? kernel->replaces : name(); }

std::optional<int> Node::input_for(int argument) const {
  for (int i = 0; i < std::ssize(slots); ++i) {
    if (slots[i].argument == argument) return i;
  }
  return std::nullopt;
}

const Node::Write* Node::write_through_view() const {
  const auto found = std::ranges::find_if(writes, [](const Write& write) { return write.view.has_value(); });
  return found == writes.end() ? nullptr : &*found;
}

void Node::unbind(std::span<c10::IValue> given, absl::FunctionRef<void(const at::Tensor&, Slot)> visit) {
  arguments.reserve(given.size());
  for (int i = 0; i < std::ssize(given); ++i) {
    if (given[i].isTensor() && given[i].toTensor().defined()) {
      visit(given[i].toTensor(), slots.emplace_back(Slot{i, -1}));
      given[i] = c10::IValue();
    } else if (given[i].isList() && may_hold_tensors(given[i])) {
      for (int element = 0; const c10::IValue& item : given[i].toListRef()) {
        if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor(), slots.emplace_back(Slot{i, element}));
        ++element;
      }
      given[i] = map_tensors(given[i], [](const at::Tensor&) { return at::Tensor(); });
    }
    arguments.push_back(std::move(given[i]));
  }
}

torch::jit::Stack Node::bind(std::span<const at::Tensor> tensors) const {
  torch::jit::Stack stack = arguments;
  for (size_t i = 0; i < slots.size(); ++i) {
    const auto [argument, element] = slots[i];
    if (element < 0) {
      stack[argument] = tensors[i];
      continue;
    }
    // A list is shared by reference, and the node's own must stay empty.
    if (i == 0 || slots[i - 1].argument != argument) stack[argument] = stack[argument].toList().copy();
    stack[argument].toList().set(element, tensors[i]);
  }
  if (draw) std::ranges::replace_if(stack, &c10::IValue::isGenerator, c10::IValue());
  return stack;
}

std::vector<ValueId> Graph::results() const {
  std::vector<ValueId> result = loss_terms;
  for (const auto& [name, value] : outputs) result.push_back(value);
  for (const auto& [buffer, value] : states) result.push_back(value);
  return result;
}

int Graph::anchor(const Node& node) const {
  // A parameter comes before an activation, and a later value before an earlier one.
  std::pair latest(false, kNoValue);
  for (const ValueId input : node.inputs) {
    if (values[input].anchor >= 0)
      latest = std::max(latest, {values[input].source == Value::Source::kParameter, input});
  }
  return latest.second == kNoValue ? -1 : values[latest.second].anchor;
}

bool is_cast(const Graph& graph, const Node& node) {
  if ((!node.is("to") && !node.is("type_as")) || node.is_view) return false;
  const at::ScalarType from = graph.type(node.inputs[0]).dtype;
  const at::ScalarType to = graph.type(node.result()).dtype;
  return from != to && at::isFloatingType(from) && at::isFloatingType(to);
}

c10::IValue map_tensors(const c10::IValue& value, absl::FunctionRef<at::Tensor(const at::Tensor&)> visit) {
  if (value.isTensor()) return visit(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  list.reserve(value.toListRef().size());
  for (const c10::IValue& element : value.toListRef()) list.push_back(map_tensors(element, visit));
  return list;
}

Tensors flatten_tensors(std::span<const c10::IValue> values) {
  Tensors tensors;
  for (const c10::IValue& value : values) {
    if (value.isTensor()) {
      tensors.push_back(value.toTensor());
    } else if (value.isList()) {
      for (const c10::IValue& element : value.toListRef()) {
        if (element.isTensor()) tensors.push_back(element.toTensor());
      }
    }
  }
  return tensors;
}

}  // namespace pipewright
