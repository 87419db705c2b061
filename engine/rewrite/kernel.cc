#include "engine/rewrite/kernel.h"

#include <ATen/ATen.h>

#include "tracer/backward_node.h"

namespace pipewright {
namespace {

// With contents that a kernel can read from its memory.
at::Tensor readable(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) return tensor.to_dense();
  return tensor.is_neg() || tensor._is_zerotensor() ? tensor.clone() : tensor;
}

}  // namespace

Tensors run_kernel(const Kernel& kernel, const Graph& graph, const Node& node, Tensors inputs, RandomKey random,
                   InputSet direct, std::function<void(int, Gradient)> hand_over) {
  const bool tracked = node.grad_mode && at::GradMode::is_enabled();
  const at::NoGradGuard untracked;
  Kernel::Call call{.random = random};
  for (size_t i = 0; i < inputs.size(); ++i) {
    call.wanted[i] = tracked && (direct[i] || inputs[i].requires_grad());
    call.inputs.push_back(readable(inputs[i].requires_grad() ? inputs[i].tensor_data() : inputs[i]));
  }
  Kernel::Result result = kernel.run(call);
  if (call.wanted.none()) return std::move(result.outputs);

  auto backward = [own = std::move(result.backward), hand_over = std::move(hand_over), wanted = call.wanted, direct,
                   &graph, &node, device = call.inputs[0].device()](const Gradients& given) {
    Gradients gradients(node.inputs.size());
    if (!given[0].defined()) return gradients;
    Kernel::Gradients found = own(readable(given[0]));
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
  // A view cannot be given a history of its own.
  result.outputs[0] = result.outputs[0].tensor_data();
  attach_backward({result.outputs.data(), 1}, inputs, std::move(backward));
  return std::move(result.outputs);
}

void add_gradient_to(const at::Tensor& sum, bool empty, const Gradient& gradient) {
  if (const AddGradient* add = std::get_if<AddGradient>(&gradient)) return (*add)(sum, empty);
  const auto& tensor = std::get<at::Tensor>(gradient);
  if (empty && tensor.is_sparse()) sum.zero_();
  empty && !tensor.is_sparse() ? sum.copy_(tensor) : sum.add_(tensor);
}

}  // namespace pipewright
