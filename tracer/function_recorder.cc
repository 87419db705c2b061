#include "tracer/function_recorder.h"

#include <absl/cleanup/cleanup.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_cat.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <map>

#include "pipewright/error.h"
#include "tensors/device_label.h"
#include "tensors/modes.h"

namespace pipewright {
namespace {

// Adds to the node's inputs what its backward reads from outside.
void capture_inputs(Node& node, const RecordedFunction& function) {
  absl::flat_hash_set<ValueId> available(node.inputs.begin(), node.inputs.end());
  available.insert(function.output_gradients.begin(), function.output_gradients.end());
  const auto need = [&](ValueId value) {
    if (available.insert(value).second) node.inputs.push_back(value);
  };
  for (const Node& step : function.backward) {
    std::ranges::for_each(step.inputs, need);
    available.insert(step.outputs.begin(), step.outputs.end());
  }
  std::ranges::for_each(function.input_gradients, need);
}

}  // namespace

void FunctionRecorder::before_operator() {
  if (candidates_.empty() || !at::GradMode::is_enabled() || bindings_.in_backward()) return;
  for (const at::Tensor& candidate : candidates_) before_use(candidate);
  candidates_.clear();
}

void FunctionRecorder::after_operator(const torch::jit::Stack& results) {
  if (!step_.training || at::GradMode::is_enabled() || bindings_.in_backward()) return;
  for (const at::Tensor& result : flatten_tensors(results)) {
    if (result.defined() && bindings_.is_unknown(result)) candidates_.push_back(result);
  }
}

void FunctionRecorder::before_use(const at::Tensor& tensor) {
  if (bindings_.in_backward() || bindings_.marker().foreign_history(tensor) == nullptr) return;
  if (!bindings_.is_unknown(tensor) || step_.model->parameter_in(tensor)) return;
  // The pointer is copied, since `settle` gives the tensor another grad_fn.
  const AutogradNodePtr function = tensor.grad_fn();  // NOLINT(performance-unnecessary-copy-initialization)
  // A real view of a tensor that was written to has a grad_fn of LibTorch's own.
  if (tensor.is_view() && function->name().find("CppNode") == std::string::npos) return;
  if (std::ranges::none_of(candidates_, [&](const at::Tensor& other) { return other.is_same(tensor); })) {
    candidates_.push_back(tensor);
  }
  settle(function);
}

void FunctionRecorder::settle(const AutogradNodePtr& function) {
  const at::NoGradGuard no_grad;
  Graph& graph = recording_.graph;
  auto recorded = std::make_shared<RecordedFunction>();
  recorded->name = function->name();
  if (!function->tensor_pre_hooks().empty() || !function->retains_grad_hooks().empty() ||
      !function->pre_hooks().empty() || !function->post_hooks().empty()) {
    throw Error(absl::StrCat("a result of ", recorded->name,
                             " has a hook or retains its gradient, which cannot be recorded. Put that code into the "
                             "backward of an autograd Function."));
  }

  std::map<uint32_t, at::Tensor> outputs;
  for (const at::Tensor& candidate : candidates_) {
    if (bindings_.marker().foreign_history(candidate) == function.get()) outputs[candidate.output_nr()] = candidate;
  }
  Node node;
  node.grad_mode = true;
  node.is_view = true;
  std::vector<std::optional<TensorType>> types;
  std::vector<int> memories;
  for (const auto& [number, output] : outputs) {
    const Binding binding = bindings_.resolve(output);
    node.inputs.push_back(binding.value);
    memories.push_back(binding.memory);
    types.emplace_back(TensorType::of(output));
  }
  std::vector<ValueId> inputs;
  for (const torch::autograd::Edge& edge : function->next_edges()) inputs.push_back(input_at(edge, recorded->name));

  const size_t first_node = graph.nodes.size();
  {
    bindings_.enter_backward();
    const absl::Cleanup leave = [&] { bindings_.leave_backward(); };
    Gradients gradients(function->num_inputs());
    for (const auto& [number, output] : outputs) {
      const TensorType type{.dtype = output.scalar_type(),
                            .sizes = at::DimVector(output.sizes()),
                            .strides = c10::contiguous_strides(output.sizes())};
      recorded->output_gradients.push_back(recording_.builder().add_source(Value::Source::kGradient, 0, type));
      gradients[number] = bindings_.add_placeholder({recorded->output_gradients.back()}, nullptr);
      set_label(gradients[number], step_.model->device());
    }
    {
      const ModeGuard as_in_autograd(false);
      const Interception interception(interceptor_);
      gradients = (*function)(std::move(gradients));
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] == kNoValue || !gradients.at(i).defined()) continue;
      if (bindings_.is_stray(gradients[i])) refuse_stray(gradients[i], recorded->name + " returned");
      node.inputs.push_back(inputs[i]);
      recorded->input_gradients.push_back(bindings_.resolve(gradients[i]).value);
    }
  }
  recorded->backward = recording_.builder().take_nodes(first_node);

  capture_inputs(node, *recorded);
  node.signature = Digest(graph.structure.value()).add_all(recorded->input_gradients).value();
  node.function = std::move(recorded);
  const ValueIds results = recording_.builder().add_node(std::move(node), types).outputs;
  for (size_t i = 0; const auto& [number, output] : outputs) {
    // If an input was changed in place, its other aliases would miss the backward.
    const bool in_place = std::ranges::any_of(function->next_edges(), [&](const torch::autograd::Edge& edge) {
      const std::optional<int> handle = bindings_.marker().handle_at(edge);
      return handle && bindings_.tensor_at(*handle).is_same(output);
    });
    if (in_place) {
      bindings_.forbid(memories[i],
                       "a tensor is used after a torch::autograd::Function changed an alias of it in place. Give the "
                       "Function a clone().");
    }
    bindings_.rebind(output, {results[i]});
    results_[{function.get(), number}] = results[i++];
  }
  settled_.push_back(function);
}

ValueId FunctionRecorder::input_at(const torch::autograd::Edge& edge, const std::string& name) {
  if (!edge.is_valid()) return kNoValue;
  if (const std::optional<int> handle = bindings_.handle_at(edge)) return bindings_.resolve(*handle).value;
  if (const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get())) {
    if (!bindings_.is_unknown(leaf->variable) || bindings_.is_stray(leaf->variable))
      refuse_outside_trainable(leaf->variable);
    return bindings_.resolve(leaf->variable).value;
  }
  const auto is_its_result = [&](const at::Tensor& t) {
    return bindings_.marker().foreign_history(t) == edge.function.get();
  };
  if (std::ranges::any_of(candidates_, is_its_result)) settle(edge.function);
  const auto found = results_.find({edge.function.get(), edge.input_nr});
  if (found != results_.end()) return found->second;
  throw Error(absl::StrCat("an input of ", name, " has a history that was not recorded (", edge.function->name(),
                           "). Compute it from the module's parameters inside the step function, and clone() it if it "
                           "is a view of a tensor that was written to."));
}

}  // namespace pipewright
