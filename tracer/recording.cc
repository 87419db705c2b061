#include "tracer/recording.h"

namespace pipewright {

ValueId Recording::add_source(Value::Source source, int index, TensorType type, int ordinal) {
  graph.structure.add(source).add(index);
  type.add_to(graph.structure);
  const int anchor = source == Value::Source::kParameter ? index : -1;
  if (anchor >= 0) latest_parameter = anchor;
  graph.values.push_back({source, index, ordinal, anchor, std::move(type)});
  return static_cast<ValueId>(graph.values.size() - 1);
}

const Node& Recording::add_node(Node node, std::span<const std::optional<TensorType>> output_types) {
  const int anchor = graph.anchor(node);
  graph.structure.add(node.signature).add_all(node.inputs).add(node.draw.value_or(-1));
  for (const Node::Write& write : node.writes)
    graph.structure.add(write.view ? write.view->offset : -1).add(write.detached);
  for (const std::optional<TensorType>& type : output_types) {
    node.outputs.push_back(type ? static_cast<ValueId>(graph.values.size()) : kNoValue);
    if (!type) continue;
    graph.structure.add_all(type->sizes);
    graph.values.push_back({Value::Source::kNode, static_cast<int32_t>(graph.nodes.size()), 0, anchor, *type});
  }
  return graph.nodes.emplace_back(std::move(node));
}

}  // namespace pipewright
