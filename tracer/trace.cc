#include "tracer/trace.h"

#include <absl/container/flat_hash_map.h>

namespace pipewright {

proto::Trace make_trace(const Graph& graph, std::span<const int> nodes, const ModelTensors& model,
                        absl::FunctionRef<Cost(const Node&)> cost) {
  proto::Trace trace;
  for (const ModelTensors::Entry& entry : model.parameters()) {
    proto::Trace::Parameter& parameter = *trace.add_parameters();
    parameter.mutable_names()->Assign(entry.names.begin(), entry.names.end());
    parameter.set_bytes(static_cast<int64_t>(entry.tensor.nbytes()));
    parameter.set_trainable(entry.tensor.requires_grad());
  }

  absl::flat_hash_map<uint64_t, Cost> costs;
  std::vector<int> traced(graph.values.size(), -1);
  for (const int index : nodes) {
    const Node& node = graph.nodes[index];
    proto::Trace::Operator& op = *trace.add_operators();
    op.set_name(node.name());
    op.set_module(model.module_of(graph.anchor(node)));

    Digest key(node.signature);
    for (const ValueId input : node.inputs) {
      const Value& value = graph.values[input];
      key.add(value.source);
      if (traced[input] >= 0) op.add_inputs(traced[input]);
      if (value.source != Value::Source::kParameter) continue;
      proto::Trace::Use& use = *op.add_uses();
      use.set_parameter(value.index);
      use.set_ordinal(value.ordinal);
    }
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      traced[output] = trace.values_size();
      op.add_outputs(traced[output]);
      proto::Trace::Value& value = *trace.add_values();
      value.set_bytes(graph.type(output).bytes());
      value.set_has_gradient(graph.type(output).requires_grad);
    }

    const auto [found, fresh] = costs.try_emplace(key.value());
    if (fresh) found->second = cost(node);
    op.set_forward_seconds(found->second.forward_seconds);
    op.set_backward_input_seconds(found->second.backward_input_seconds);
    op.set_backward_weight_seconds(found->second.backward_weight_seconds);
    op.set_kept_bytes(kept_bytes(graph, node));
  }
  return trace;
}

}  // namespace pipewright
