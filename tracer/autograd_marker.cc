#include "tracer/autograd_marker.h"

#include <torch/csrc/autograd/variable.h>

#include "pipewright/error.h"

namespace pipewright {
namespace {

[[noreturn]] void refuse_autograd() {
  throw Error(
      "backward() or torch::autograd::grad() was called on an activation, and that cannot be recorded. Return the "
      "loss, "
      "and train_step differentiates it; write a derivative that the loss needs with ordinary operators.");
}

struct RefusingNode final : torch::autograd::Node {
  Gradients apply(Gradients&& /*gradients*/) override { refuse_autograd(); }
};

// grad() does not run a node that leads to none of its inputs, but it does call that node's tensor hooks.
struct RefusingHook final : torch::autograd::FunctionPreHook {
  Gradients operator()(const Gradients& /*gradients*/) override { refuse_autograd(); }
};

}  // namespace

AutogradMarker::AutogradMarker() : node_(make_autograd_node<RefusingNode>()) {
  node_->add_tensor_pre_hook(std::make_unique<RefusingHook>());
}

void AutogradMarker::mark(const at::Tensor& tensor, int handle) {
  torch::autograd::impl::set_gradient_edge(tensor, {node_, node_->add_input_metadata(tensor)});
  handles_.push_back(handle);
}

std::optional<int> AutogradMarker::handle_at(const torch::autograd::Edge& edge) const {
  return edge.function == node_ ? std::optional(handles_[edge.input_nr]) : std::nullopt;
}

torch::autograd::Node* AutogradMarker::foreign_history(const at::Tensor& tensor) const {
  torch::autograd::Node* history = torch::autograd::impl::grad_fn_unsafe(tensor);
  return history == node_.get() ? nullptr : history;
}

size_t AutogradMarker::hooks() const {
  return node_->tensor_pre_hooks().size() - 1 + node_->pre_hooks().size() + node_->post_hooks().size() +
         node_->retains_grad_hooks().size();
}

bool has_hooks(const at::Tensor& tensor) {
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr) return false;
  if (meta->post_acc_grad_hooks_ != nullptr) return true;
  if (meta->cpp_hooks_list_ == nullptr) return meta->retains_grad_ || !meta->hooks_.empty();
  return std::ranges::any_of(*meta->cpp_hooks_list_, [](const auto& hook) { return hook != nullptr; });
}

GradientHook registered_hooks(const at::Tensor& tensor) {
  const torch::autograd::AutogradMeta* meta = torch::autograd::impl::get_autograd_meta(tensor);
  if (meta == nullptr || meta->cpp_hooks_list_ == nullptr) return nullptr;
  return [hooks = meta->cpp_hooks_list_](Tensors gradients) {
    for (const auto& hook : *hooks) {
      const at::Tensor result =
          hook != nullptr && gradients[0].defined() ? at::Tensor(hook(gradients[0])) : at::Tensor();
      if (result.defined()) gradients[0] = result;
    }
    return gradients;
  };
}

}  // namespace pipewright
