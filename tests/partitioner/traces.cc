#include "tests/partitioner/traces.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "partitioner/planner.h"
#include "pipewright/error.h"
#include "proto/config.h"

namespace pipewright {

std::vector<Layer> chain(int layers) {
  std::vector<Layer> row;
  for (int i = 0; i < layers; ++i) row.push_back({absl::StrCat("h.", i), i ? std::vector{i - 1} : std::vector<int>()});
  return row;
}

proto::Trace trace_of(const std::vector<Layer>& layers) {
  proto::Trace trace;
  absl::flat_hash_map<std::string, int> parameters;
  absl::flat_hash_map<int, int> ordinals;
  for (const Layer& layer : layers) {
    proto::Trace::Operator& op = *trace.add_operators();
    op.set_name("aten::linear");
    op.set_module(layer.module);
    op.mutable_inputs()->Assign(layer.inputs.begin(), layer.inputs.end());
    op.add_outputs(trace.values_size());
    op.set_forward_seconds(layer.seconds);
    op.set_backward_input_seconds(layer.seconds);
    op.set_backward_weight_seconds(layer.seconds);
    op.set_kept_bytes(layer.kept_bytes);
    op.set_weight_kept_bytes(layer.kept_bytes / 2);
    proto::Trace::Value& value = *trace.add_values();
    value.set_bytes(layer.output_bytes);
    value.set_has_gradient(true);
    if (layer.module.empty()) continue;

    const auto [entry, is_new] = parameters.try_emplace(
        layer.module, layer.tied_to.empty() ? trace.parameters_size() : parameters.at(layer.tied_to));
    const int index = entry->second;
    if (index == trace.parameters_size()) {
      proto::Trace::Parameter& parameter = *trace.add_parameters();
      parameter.set_bytes(layer.parameter_bytes);
      parameter.set_trainable(true);
      parameter.set_optimizer_bytes(2 * layer.parameter_bytes);
    }
    if (is_new) trace.mutable_parameters(index)->add_names(layer.module + ".weight");
    proto::Trace::Use& use = *op.add_uses();
    use.set_parameter(index);
    use.set_ordinal(ordinals[index]++);
  }
  return trace;
}

proto::Plan plan_of(const proto::Trace& trace, int partitions, std::string_view config) {
  const proto::Config parsed = proto::parse_config(absl::StrCat("partitions: ", partitions, " ", config));
  return make_plan(trace, proto::resolve(parsed, partitions), {partitions});
}

std::string refusal_of(const proto::Trace& trace, int partitions, std::string_view config) {
  try {
    plan_of(trace, partitions, config);
  } catch (const Error& error) {
    return error.what();
  }
  return "";
}

std::string pin(std::string_view module, int partition) {
  return absl::StrCat(" assign { module: '", module, "' partition: ", partition, " } ");
}

std::string stages_of(const proto::Plan& plan) {
  return absl::StrJoin(plan.parameters(), " ", [](std::string* out, const proto::Plan::Parameter& parameter) {
    *out += absl::StrJoin(parameter.stages(), "");
  });
}

}  // namespace pipewright
