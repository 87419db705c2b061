#include "ir/verifier.h"

#include <absl/strings/str_cat.h>

#include <stdexcept>
#include <utility>
#include <vector>

#include "ir/kernel.h"

namespace pipewright {
namespace {

struct Defect : std::runtime_error {
  using runtime_error::runtime_error;
};

class Verifier {
 public:
  explicit Verifier(const Graph& graph) : graph_(graph), made_(graph.values.size()) {}

  void check_graph() {
    for (int index = 0; index < std::ssize(graph_.nodes); ++index) check_node(graph_.nodes[index], index);
    node_ = nullptr;
    for (const ValueId result : graph_.results()) check_use(result);
    for (const ValueId root : graph_.roots) check_use(root);
    for (ValueId value = 0; value < std::ssize(graph_.values); ++value) {
      expect(made_[value] || graph_.producer(value) == nullptr, "has no node that makes %", value);
    }
  }

 private:
  template <class... Parts>
  void expect(bool holds, const Parts&... parts) const {
    if (!holds) throw Defect(absl::StrCat(node_ != nullptr ? node_->name() : "the graph", " ", parts...));
  }

  const Value& value_at(ValueId value) const {
    expect(value >= 0 && value < std::ssize(graph_.values), "names %", value, ", which does not exist");
    return graph_.values[value];
  }

  void check_use(ValueId value) const {
    const Value::Source source = value_at(value).source;
    const bool is_given = source != Value::Source::kNode && source != Value::Source::kGradient;
    expect(is_given || made_[value], "uses %", value, " before anything makes it");
  }

  // `index` is kNoNode for a node of a function's backward.
  void check_node(const Node& node, int index) {
    node_ = nullptr;
    expect(int{node.op != nullptr} + int{node.function != nullptr} + int{node.kernel != nullptr} == 1,
           "has a node that is not exactly one of an operator, a function and a kernel");
    node_ = &node;
    for (const ValueId input : node.inputs) check_use(input);
    if (node.op != nullptr) check_operands(node);
    if (node.kernel) expect(node.inputs.size() <= InputSet().size(), "has more inputs than a kernel may");
    if (node.function) check_backward(node);
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      const Value& value = value_at(output);
      expect(!made_[output], "makes %", output, " a second time");
      expect(value.source == Value::Source::kNode && value.index == index, "makes %", output,
             ", which names another source");
      made_[output] = true;
    }
  }

  void check_operands(const Node& node) const {
    expect(node.slots.size() == node.inputs.size(), "has ", node.inputs.size(), " inputs for ", node.slots.size(),
           " slots");
    for (const Node::Slot& slot : node.slots) {
      expect(slot.argument >= 0 && slot.argument < std::ssize(node.arguments), "has no argument ", slot.argument);
    }
    for (const Node::Write& write : node.writes) {
      expect(write.input >= 0 && write.input < std::ssize(node.inputs) && write.output >= 0 &&
                 write.output < std::ssize(node.outputs),
             "writes to a memory that is not among its inputs and outputs");
    }
  }

  // The values of a backward can be used only inside it.
  void check_backward(const Node& node) {
    const RecordedFunction& function = *node.function;
    expect(function.output_gradients.size() == node.outputs.size() &&
               node.inputs.size() >= node.outputs.size() + function.input_gradients.size(),
           "has gradients that do not match its inputs and outputs");
    for (const ValueId gradient : function.output_gradients) {
      expect(value_at(gradient).source == Value::Source::kGradient, "takes %", gradient, " for a gradient");
      made_[gradient] = true;
    }
    for (const Node& step : function.backward) check_node(step, kNoNode);
    node_ = &node;
    for (const ValueId gradient : function.input_gradients) check_use(gradient);

    for (const ValueId gradient : function.output_gradients) made_[gradient] = false;
    for (const Node& step : function.backward) {
      for (const ValueId output : step.outputs) {
        if (output != kNoValue) made_[output] = false;
      }
    }
  }

  const Graph& graph_;
  std::vector<bool> made_;      // This is indexed by value.
  const Node* node_ = nullptr;  // This is the node that is being checked, if any is.
};

}  // namespace

std::optional<std::string> find_defect(const Graph& graph) try {
  Verifier(graph).check_graph();
  return std::nullopt;
} catch (const Defect& defect) {
  return defect.what();
}

}  // namespace pipewright
