#include "passes/matcher.h"

#include <algorithm>

namespace pipewright {

Matcher::Matcher(const Graph& graph, bool may_draw) : graph_(graph), uses_(graph.values.size()), may_draw_(may_draw) {
  for (const ValueId result : graph.results()) ++uses_[result];
  for (const Node& node : graph.nodes) {
    for (const ValueId input : node.inputs) ++uses_[input];
  }
}

const Node* Matcher::before(const Node& user, ValueId value) const {
  const Node* node = graph_.producer(value);
  const bool alike = node != nullptr && node->op != nullptr && node->grad_mode == user.grad_mode && !node->autocast;
  return alike ? node : nullptr;
}

const Node* Matcher::only_for(const Node& user, ValueId value) const {
  return has_one_use(value) ? before(user, value) : nullptr;
}

bool Matcher::all_are(std::span<const ValueId> values, at::ScalarType dtype) const {
  return std::ranges::all_of(values, [&](ValueId value) {
    const TensorType& own = type(value);
    return own.dtype == dtype && own.strides.size() == own.sizes.size() && own.numel() > 0;
  });
}

bool Matcher::is_sum(const Node& node) const {
  return applies(&node, "add") && node.inputs.size() == 2 && node.arguments[2].toScalar().equal(1);
}

bool applies(const Node* node, std::string_view builtin) {
  if (node == nullptr || node->op == nullptr || node->is_check() || result_of(*node) == kNoValue) return false;
  const std::string_view name = node->op->builtin;
  if (node->writes.empty()) return name == builtin && node->outputs.size() == 1;
  const Node::Write& write = node->writes.front();
  return name.ends_with('_') && name.substr(0, name.size() - 1) == builtin && node->writes.size() == 1 &&
         write.input == 0 && !write.view && !write.detached;
}

bool hides_write(const Graph& graph, const Node& node) {
  return !node.grad_mode && std::ranges::any_of(node.writes, [&](const Node::Write& write) {
    return graph.type(node.outputs[write.output]).requires_grad;
  });
}

}  // namespace pipewright
