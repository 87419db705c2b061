#include "tracer/gradient_hooks.h"

#include <absl/strings/str_cat.h>

#include <map>
#include <ranges>

#include "pipewright/error.h"

namespace pipewright {
namespace {

Node hook_node(GraphBuilder& builder, const Graph& graph, RecordedFunction::Hook hook, const ValueIds& inputs) {
  auto function = std::make_shared<RecordedFunction>();
  function->name = "a gradient hook";
  function->hook = hook;
  for (const ValueId input : inputs) {
    const TensorType& type = graph.type(input);
    function->output_gradients.push_back(
        builder.add_source(Value::Source::kGradient, 0,
                           {.dtype = type.dtype, .sizes = type.sizes, .strides = c10::contiguous_strides(type.sizes)}));
  }
  function->input_gradients = function->output_gradients;

  Node node{.function = std::move(function), .inputs = inputs};
  node.inputs.insert(node.inputs.end(), inputs.begin(), inputs.end());
  node.grad_mode = true;
  node.is_view = true;
  node.signature = graph.structure.value();
  return node;
}

// Returns, for each value, whether any of `results` depends on it.
std::vector<bool> leading_to(const Graph& graph, std::span<const ValueId> results) {
  std::vector<bool> leads(graph.values.size());
  for (const ValueId result : results) leads[result] = true;
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (std::ranges::none_of(node.outputs, [&](ValueId output) { return output != kNoValue && leads[output]; }))
      continue;
    for (const ValueId input : node.inputs) leads[input] = true;
  }
  return leads;
}

}  // namespace

void insert_hooks(Recording& recording) {
  if (recording.hooks.empty()) return;
  Graph& graph = recording.graph;
  GraphBuilder builder = recording.builder();

  // Of several hooks on one value, the first is nearest to the uses, so that the backward comes to it first.
  absl::flat_hash_map<ValueId, ValueId> innermost;
  std::map<int, std::vector<Node>> following;
  for (int index = 0; const auto& [values, group, call] : recording.hooks) {
    ValueIds inputs;
    ValueIds outputs;
    int after = 0;
    for (const ValueId value : values) {
      ValueId& inner = innermost.try_emplace(value, value).first->second;
      outputs.push_back(inner);
      inputs.push_back(inner = builder.reroute(inner));
      after = std::max(after, graph.values[inner].index);
      if (auto count = recording.label_counts.extract(outputs.back())) recording.label_counts[inner] = count.mapped();
    }
    graph.structure.add(group);
    Node& node = following[after].emplace_back(hook_node(builder, graph, {index++, group}, inputs));
    node.outputs = std::move(outputs);
    node.region = graph.nodes[after].region;
  }
  for (int index = 0; Node& node : builder.take_nodes()) {
    builder.append(std::move(node));
    for (Node& hook : std::views::reverse(following[index++])) builder.append(std::move(hook));
  }
}

void check_hooks_are_reached(const Recording& recording, const ModelTensors& model) {
  if (recording.hooks.empty() || recording.loss == kNoValue || recording.lacks_term) return;
  const std::vector<bool> to_loss = leading_to(recording.graph, {&recording.loss, 1});
  const std::vector<bool> to_terms = leading_to(recording.graph, recording.graph.loss_terms);
  for (const RequestedHook& hook : recording.hooks) {
    for (const ValueId value : hook.values) {
      if (!to_loss[value] || to_terms[value]) continue;
      throw Error(absl::StrCat("an activation ", model.describe_place(recording.graph.values[value].anchor),
                               " has a hook, but comes after the batch's rows are summed or mixed, where no microbatch "
                               "has its gradient. Hook an earlier one, or change the gradient with a "
                               "torch::autograd::Function."));
    }
  }
}

}  // namespace pipewright
