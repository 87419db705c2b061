#include "engine/runtime/kernel_call.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "tensors/backward_node.h"

namespace pipewright {
namespace {

// Returns the tensor in a form whose contents a kernel can read straight from memory.
at::Tensor readable(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return tensor.to_dense();
  return tensor.is_neg() || tensor._is_zerotensor() ? tensor.clone() : tensor;
}

bool is_differentiable(const Graph& graph, ValueId output) {
  return output != kNoValue && graph.type(output).requires_grad;
}

Tensors output_gradients(const Graph& graph, const Node& node, const Gradients& given, at::Device device) {
  Tensors gradients;
  for (const ValueId output : node.outputs) {
    if (!is_differentiable(graph, output)) continue;
    const at::Tensor& gradient = given[gradients.size()];
    gradients.push_back(gradient.defined() ? readable(gradient) : graph.type(output).empty(device).zero_());
  }
  return gradients;
}

}  // namespace

Tensors run_kernel(const Graph& graph, const Node& node, Tensors inputs, Kernel::Call call, InputSet direct,
                   std::function<void(int, Gradient)> hand_over) {
  const bool tracked = node.grad_mode && at::GradMode::is_enabled();
  const at::NoGradGuard untracked;
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.wanted[i] = tracked && (direct[i] || inputs[i].requires_grad());
    call.inputs.push_back(readable(inputs[i].requires_grad() ? inputs[i].tensor_data() : inputs[i]));
  }
  Kernel::Result result = node.kernel->run(call);
  if (call.wanted.none()) return std::move(result.outputs);

  auto backward = [own = std::move(result.backward), hand_over = std::move(hand_over), wanted = call.wanted, direct,
                   &graph, &node, device = call.inputs[0].device()](const Gradients& given) {
    Gradients gradients(node.inputs.size());
    if (std::ranges::none_of(given, &at::Tensor::defined)) return gradients;
    Kernel::Gradients found = own(output_gradients(graph, node, given, device));
    for (int i = 0; i < std::min(std::ssize(found), std::ssize(gradients)); ++i) {
      if (!wanted[i]) continue;
      if (direct[i]) {
        hand_over(i, std::move(found[i]));
      } else if (at::Tensor* tensor = std::get_if<at::Tensor>(&found[i])) {
        gradients[i] = std::move(*tensor);
      } else {
        const TensorType& type = graph.type(node.inputs[i]);
        add_gradient_to(gradients[i] = type.empty(device), true, found[i]);
      }
    }
    return gradients;
  };
  Tensors differentiable;
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    // A view cannot be given a history of its own.
    if (is_differentiable(graph, node.outputs[i]))
      differentiable.push_back(result.outputs[i] = result.outputs[i].tensor_data());
  }
  attach_backward(differentiable, inputs, std::move(backward));
  return std::move(result.outputs);
}

void add_gradient_to(const at::Tensor& sum, bool empty, const Gradient& gradient) {
  if (const AddGradient* add = std::get_if<AddGradient>(&gradient)) return (*add)(sum, empty);
  const auto& tensor = std::get<at::Tensor>(gradient);
  if (empty && tensor.is_sparse()) sum.zero_();
  empty && !tensor.is_sparse() ? sum.copy_(tensor) : sum.add_(tensor.is_sparse() ? tensor.to(sum.dtype()) : tensor);
}

}  // namespace pipewright
