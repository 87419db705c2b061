#include "engine/runtime/replay.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_cat.h>

#include "pipewright/error.h"
#include "tensors/backward_node.h"
#include "tensors/contents.h"
#include "tensors/modes.h"

namespace pipewright {
namespace {

bool laid_out_as(const at::Tensor& tensor, const TensorType& type) {
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.size(axis) > 1 && tensor.stride(axis) != type.strides[axis]) return false;
  }
  return true;
}

at::Tensor copy_as(const at::Tensor& tensor, const TensorType& type) {
  return at::empty_strided(type.sizes, type.strides, tensor.options()).copy_(tensor);
}

// Strides can differ from the recorded ones: kernels choose their own, and what arrives from another rank is
// contiguous. Whatever `view` could do with strides that have gaps, it can do with a contiguous tensor.
at::Tensor conform(const at::Tensor& tensor, const TensorType& type, bool at_start_of_storage) {
  if (tensor.layout() != at::kStrided) return tensor;
  if (!type.dense()) return tensor.contiguous();
  const bool fits = laid_out_as(tensor, type) && (!at_start_of_storage || tensor.storage_offset() == 0);
  return fits ? tensor : copy_as(tensor, type);
}

// A write through a view needs the recorded strides. A write to the whole tensor keeps those that a kernel has chosen.
at::Tensor writable(at::Tensor tensor, const TensorType& type, bool through_view) {
  if (!type.dense()) return tensor.clone();
  const bool ours = tensor.use_count() == 1 && tensor.storage().use_count() == 1 && !tensor.is_view() &&
                    !(tensor.is_leaf() && tensor.requires_grad());
  if (!through_view && tensor.is_non_overlapping_and_dense()) return ours ? tensor : tensor.clone();
  if (ours && tensor.storage_offset() == 0 && laid_out_as(tensor, type)) return tensor;
  return copy_as(tensor, type);
}

// Beside its first result, an operator of LibTorch's may return what only its backward needs, such as embedding_bag's
// offset2bag. Each kernel has its own idea of those, and a meta kernel mostly has CUDA's. Programs drop them.
at::Tensor fit_by_product(const Node& node, const at::Tensor& result, const TensorType& type) {
  if (result.defined() && result.sizes() == at::IntArrayRef(type.sizes)) return result.to(type.dtype);
  return without_contents(
      type, forbidden_storage(absl::StrCat("it is a later result of ", node.name(),
                                           ", whose shape depends on the kernel that runs. Use only the first.")));
}

void fit_results(const Graph& graph, const Node& node, Tensors& results) {
  const bool has_all = results.size() == node.outputs.size();
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    if (node.outputs[i] == kNoValue) continue;
    const TensorType& type = graph.type(node.outputs[i]);
    const bool present = has_all && results[i].defined();
    if (present && results[i].sizes() == at::IntArrayRef(type.sizes) && results[i].scalar_type() == type.dtype)
      continue;
    if (has_all && i > 0 && !node.op->is_custom()) {
      results[i] = fit_by_product(node, results[i], type);
      continue;
    }
    throw Error(absl::StrCat(node.name(), " gave ", present ? TensorType::of(results[i]).to_string() : "other results",
                             " where ", type.to_string(), " was recorded.",
                             node.op->is_custom() ? " If its results' shapes depend on its inputs' contents, register "
                                                    "it with at::Tag::dynamic_output_shape."
                                                  : " Its meta kernel and its real one disagree."));
  }
}

// Returns the device of the first input that is not on the CPU, if there is one, because numbers stay on the CPU.
at::Device device_of(const Tensors& inputs) {
  const auto found = std::ranges::find_if_not(inputs, &at::Tensor::is_cpu);
  return found == inputs.end() ? at::kCPU : found->device();
}

void adapt_arguments(const OperatorInfo& op, at::Device device, torch::jit::Stack& stack) {
  for (c10::IValue& argument : stack) {
    if (argument.isDevice()) argument = device;
  }
  for (const int argument : op.host_arguments) {
    if (stack[argument].isTensor()) stack[argument] = stack[argument].toTensor().cpu();
  }
}

// Inside a composite operator, autocast depends on the kernels that the device picks, so a result gets the dtype that
// the program saw. Some results are made on the CPU wherever their inputs are.
void adapt_results(const Graph& graph, const Node& node, at::Device device, Tensors& results) {
  for (size_t i = 0; i < std::min(results.size(), node.outputs.size()); ++i) {
    if (node.outputs[i] == kNoValue || !results[i].defined()) continue;
    const at::ScalarType dtype = node.autocast ? graph.type(node.outputs[i]).dtype : results[i].scalar_type();
    if (results[i].device() != device || results[i].dtype() != dtype) results[i] = results[i].to(device, dtype);
  }
}

Tensors replay_operator(const Graph& graph, const Node& node, Tensors inputs, RandomKey random) {
  const at::Device device = device_of(inputs);
  // A random operator fills its result in the order of memory, so its draws depend on strides too.
  if ((node.op->needs_strides && !node.reaches_through) || node.draw) {
    const bool addresses_storage = node.op->builtin.starts_with("as_strided");
    for (size_t i = 0; i < inputs.size(); ++i) {
      inputs[i] = conform(inputs[i], graph.type(node.inputs[i]), addresses_storage);
    }
  }
  const bool through_view = node.write_through_view() != nullptr;
  Tensors memories;
  const int first_memory = node.writes.empty() ? 0 : node.writes.front().output;
  for (const Node::Write& write : node.writes) {
    if (write.output - first_memory < std::ssize(memories)) continue;
    memories.push_back(writable(std::move(inputs[write.input]), graph.type(node.inputs[write.input]), through_view));
  }

  const at::AutoGradMode grad_mode(node.grad_mode && at::GradMode::is_enabled());
  std::optional<AutocastGuard> autocast;
  if (node.autocast) autocast.emplace(device.type(), node.autocast->dtype);
  for (const auto& [input, output, view, detached] : node.writes) {
    at::Tensor& target = inputs[input];
    target = detached ? memories[output - first_memory].detach() : memories[output - first_memory];
    if (view) target = target.as_strided(view->sizes, view->strides, view->offset);
  }
  torch::jit::Stack stack = node.bind(inputs);
  if (!device.is_cpu()) adapt_arguments(*node.op, device, stack);
  if (node.draw) random.seed_draw(*node.draw, device);
  node.op->handle.callBoxed(stack);

  if (node.op->role == OperatorInfo::Role::kEqual && stack.front().toBool()) {
    throw Error(
        "torch::equal compared two activations that were computed apart, so it answered false, but they turned out "
        "equal. Pass the same tensor twice (as query and key of nn::MultiheadAttention), or ask for their contents "
        "with (a == b).all().item<bool>().");
  }
  Tensors results = flatten_tensors(stack);
  results.insert(results.end(), memories.begin(), memories.end());
  if (!device.is_cpu() || (node.autocast && !node.op->is_custom())) adapt_results(graph, node, device, results);
  fit_results(graph, node, results);
  return results;
}

Gradients call_hook(const GradientHook& hook, const Gradients& gradients) {
  const Tensors results = hook(Tensors(gradients.begin(), gradients.end()));
  if (results.size() != gradients.size())
    throw Error(absl::StrCat("a gradient hook returned ", results.size(), " gradients for ", gradients.size(), "."));
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined() || !gradients[i].defined()) continue;
    if (results[i].sizes() == gradients[i].sizes() && results[i].options().type_equal(gradients[i].options())) continue;
    throw Error(absl::StrCat("a gradient hook turned ", TensorType::of(gradients[i]).to_string(), " on ",
                             gradients[i].device().str(), " into ", TensorType::of(results[i]).to_string(), " on ",
                             results[i].device().str(), ". Return a tensor like the one that it is given."));
  }
  return {results.begin(), results.end()};
}

Tensors replay_function(const Graph& graph, const Node& node, Tensors inputs, RandomKey random,
                        std::span<const GradientHook> hooks) {
  const RecordedFunction& function = *node.function;
  const size_t outputs = node.outputs.size();
  Tensors results;
  for (size_t i = 0; i < outputs; ++i) results.push_back(inputs[i].detach());
  if (!at::GradMode::is_enabled()) return results;

  const auto differentiable = std::span(inputs).subspan(outputs, function.input_gradients.size());
  if (function.hook && !hooks.empty()) {
    attach_backward(results, differentiable, std::bind_front(call_hook, hooks[function.hook->index]));
    return results;
  }

  absl::flat_hash_map<ValueId, at::Tensor> saved;
  for (size_t i = 0; i < inputs.size(); ++i) saved[node.inputs[i]] = inputs[i].detach();
  auto backward = [&graph, &function, random, device = device_of(inputs),
                   values = std::move(saved)](Gradients gradients) mutable {
    for (size_t i = 0; i < gradients.size(); ++i) {
      const TensorType& type = graph.type(function.output_gradients[i]);
      values[function.output_gradients[i]] = gradients[i].defined() ? gradients[i] : type.empty(device).zero_();
    }
    for (const Node& step : function.backward) {
      Tensors operands;
      for (const ValueId input : step.inputs) operands.push_back(values.at(input));
      Tensors produced = replay_operator(graph, step, std::move(operands), random);
      for (size_t i = 0; i < step.outputs.size(); ++i) values[step.outputs[i]] = std::move(produced[i]);
    }
    Gradients result;
    for (const ValueId gradient : function.input_gradients) result.push_back(values.at(gradient));
    return result;
  };
  attach_backward(results, differentiable, std::move(backward));
  return results;
}

}  // namespace

Tensors replay(const Graph& graph, const Node& node, Tensors inputs, RandomKey random,
               std::span<const GradientHook> hooks) {
  return node.function ? replay_function(graph, node, std::move(inputs), random, hooks)
                       : replay_operator(graph, node, std::move(inputs), random);
}

}  // namespace pipewright
