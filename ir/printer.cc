#include "ir/printer.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <vector>

#include "ir/axes.h"

namespace pipewright {
namespace {

std::string name_of(ValueId value) { return absl::StrCat("%", value); }
std::string in_quotes(std::string_view text) { return absl::StrCat("\"", absl::Utf8SafeCEscape(text), "\""); }

std::string names_of(std::span<const ValueId> values) {
  return absl::StrJoin(values, ", ", [](std::string* text, ValueId value) { *text += name_of(value); });
}

// An argument holds no tensors, so a tensor that is left in it is an undefined one.
std::string constant(const c10::IValue& argument) {
  if (argument.isTensor()) return "None";
  if (argument.isString()) return in_quotes(argument.toStringRef());
  return argument.isObject() ? "object" : c10::str(argument);
}

std::string arguments_of(const Node& node) {
  if (node.op == nullptr) return names_of(node.inputs);
  std::vector<std::string> texts;
  size_t next = 0;
  const auto print = [&](const c10::IValue& argument, int position, int element) {
    const bool is_input =
        next < node.slots.size() && node.slots[next].argument == position && node.slots[next].element == element;
    return is_input ? name_of(node.inputs[next++]) : constant(argument);
  };
  for (int position = 0; position < std::ssize(node.arguments); ++position) {
    const c10::IValue& argument = node.arguments[position];
    if (!argument.isList()) {
      texts.push_back(print(argument, position, -1));
      continue;
    }
    std::vector<std::string> elements;
    for (const c10::IValue& element : argument.toListRef())
      elements.push_back(print(element, position, static_cast<int>(elements.size())));
    texts.push_back(absl::StrCat("[", absl::StrJoin(elements, ", "), "]"));
  }
  return absl::StrJoin(texts, ", ");
}

class Printer {
 public:
  Printer(const Graph& graph, const ModelTensors& model)
      : graph_(graph), model_(model), declared_(graph.values.size()) {}

  std::string print() && {
    for (const Node& node : graph_.nodes) print_node(node, "");
    for (const ValueId result : graph_.results()) declare(result);
    for (const ValueId term : graph_.loss_terms) absl::StrAppend(&text_, "loss ", name_of(term), "\n");
    for (const auto& [name, value] : graph_.outputs)
      absl::StrAppend(&text_, "output ", in_quotes(name), " ", name_of(value), "\n");
    for (const auto& [buffer, value] : graph_.states)
      absl::StrAppend(&text_, "store ", in_quotes(model_.buffers()[buffer].name()), " ", name_of(value), "\n");
    return std::move(text_);
  }

 private:
  std::string typed(ValueId value) const {
    const Split* split = graph_.split_of(value);
    return absl::StrCat(name_of(value), ": ", graph_.type(value).to_string(),
                        split != nullptr ? absl::StrCat(" split=", split->axis) : "");
  }

  void declare(ValueId id) {
    const Value& value = graph_.values[id];
    if (value.source == Value::Source::kNode || value.source == Value::Source::kGradient || declared_[id]) return;
    declared_[id] = true;
    const std::string source = value.source == Value::Source::kKnown ? "known"
                               : value.source == Value::Source::kParameter
                                   ? "parameter " + in_quotes(model_.parameters()[value.index].name())
                                   : "buffer " + in_quotes(model_.buffers()[value.index].name());
    absl::StrAppend(&text_, typed(id), " = ", source, "\n");
  }

  void print_node(const Node& node, std::string_view indent) {
    for (const ValueId input : node.inputs) declare(input);
    std::vector<std::string> outputs;
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) outputs.push_back(typed(output));
    }
    absl::StrAppend(&text_, indent, absl::StrJoin(outputs, ", "), outputs.empty() ? "" : " = ", node.name(), "(",
                    arguments_of(node), ")");
    if (!node.grad_mode && indent.empty()) text_ += " no_grad";
    if (node.autocast) absl::StrAppend(&text_, " autocast=", c10::toString(node.autocast->dtype));
    if (node.draw) absl::StrAppend(&text_, " draw=", *node.draw);
    if (node.region != kNoRegion) absl::StrAppend(&text_, " region=", node.region);
    if (const std::optional<Axes> axes = axes_of(graph_, node)) absl::StrAppend(&text_, "  # ", to_string(*axes));
    text_ += "\n";
    if (node.function) print_backward(*node.function);
  }

  void print_backward(const RecordedFunction& function) {
    absl::StrAppend(&text_, "  backward(", names_of(function.output_gradients), "):\n");
    for (const Node& step : function.backward) print_node(step, "    ");
    absl::StrAppend(&text_, "    return ", names_of(function.input_gradients), "\n");
  }

  const Graph& graph_;
  const ModelTensors& model_;
  std::vector<bool> declared_;  // This is indexed by value.
  std::string text_;
};

}  // namespace

std::string to_string(const Graph& graph, const ModelTensors& model) { return Printer(graph, model).print(); }

}  // namespace pipewright
