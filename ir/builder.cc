#include "ir/builder.h"

#include <algorithm>

namespace pipewright {

ValueId GraphBuilder::add_source(Value::Source source, int index, TensorType type, int ordinal) {
  graph_.structure.add(source).add(index);
  type.add_to(graph_.structure);
  const int anchor = source == Value::Source::kParameter ? index : -1;
  graph_.values.push_back({source, index, ordinal, anchor, std::move(type)});
  return static_cast<ValueId>(graph_.values.size() - 1);
}

const Node& GraphBuilder::add_node(Node node, std::span<const std::optional<TensorType>> output_types) {
  const int anchor = graph_.anchor(node);
  graph_.structure.add(node.signature).add_all(node.inputs).add(node.draw.value_or(-1)).add(node.region);
  for (const Node::Write& write : node.writes)
    graph_.structure.add(write.view ? write.view->offset : -1).add(write.detached);
  for (const std::optional<TensorType>& type : output_types) {
    node.outputs.push_back(type ? static_cast<ValueId>(graph_.values.size()) : kNoValue);
    if (!type) continue;
    graph_.structure.add_all(type->sizes);
    graph_.values.push_back({Value::Source::kNode, static_cast<int32_t>(graph_.nodes.size()), 0, anchor, *type});
  }
  return graph_.nodes.emplace_back(std::move(node));
}

std::vector<Node> GraphBuilder::take_nodes(size_t first) {
  const auto begin = graph_.nodes.begin() + static_cast<std::ptrdiff_t>(first);
  std::vector<Node> taken(std::make_move_iterator(begin), std::make_move_iterator(graph_.nodes.end()));
  graph_.nodes.erase(begin, graph_.nodes.end());
  for (const Node& node : taken) set_producer(node, kNoNode);
  return taken;
}

void GraphBuilder::append(Node node) {
  set_producer(node, static_cast<int>(graph_.nodes.size()));
  graph_.nodes.push_back(std::move(node));
}

void GraphBuilder::replace(int index, Node node) {
  node.region = graph_.nodes[index].region;
  set_producer(graph_.nodes[index], kNoNode);
  for (const ValueId output : node.outputs) {
    if (output == kNoValue || graph_.values[output].index == kNoNode) continue;
    std::ranges::replace(graph_.nodes[graph_.values[output].index].outputs, output, kNoValue);
  }
  set_producer(node, index);
  graph_.nodes[index] = std::move(node);
}

ValueId GraphBuilder::reroute(ValueId value) {
  const auto twin = static_cast<ValueId>(graph_.values.size());
  graph_.structure.add(value);
  graph_.values.push_back(graph_.values[value]);
  std::ranges::replace(graph_.nodes[std::exchange(graph_.values[value].index, kNoNode)].outputs, value, twin);
  return twin;
}

void GraphBuilder::set_producer(const Node& node, int index) {
  for (const ValueId output : node.outputs) {
    if (output != kNoValue) graph_.values[output].index = index;
  }
}

}  // namespace pipewright
