#include "engine/parameters/remote_gradients.h"

#include <torch/csrc/autograd/variable.h>

#include "tensors/contents.h"

namespace pipewright {
namespace {

bool (*front_is_harmless)() = nullptr;
thread_local int unwatched = 0;

// Tensor::grad, in C++ and in Python, is a virtual call on the tensor's autograd data.
struct WatchedLeaf final : torch::autograd::AutogradMeta {
  const at::Tensor& grad() const override {
    if (unwatched == 0 && is_remote && *on_read && (front_is_harmless == nullptr || !front_is_harmless()))
      std::exchange(*on_read, nullptr)(name);
    return grad_;
  }

  std::shared_ptr<RemoteGradients::OnRead> on_read;
  std::string name;
  bool is_remote = false;
};

WatchedLeaf& make_watched(const at::Tensor& parameter) {
  torch::autograd::AutogradMeta& old = *torch::autograd::impl::materialize_autograd_meta(parameter);
  auto leaf = std::make_unique<WatchedLeaf>();
  leaf->requires_grad_ = old.requires_grad_;
  leaf->grad_dtype_ = old.grad_dtype_;
  leaf->allow_grad_dtype_mismatch_ = old.allow_grad_dtype_mismatch_;
  leaf->hooks_ = std::move(old.hooks_);
  leaf->cpp_hooks_list_ = std::move(old.cpp_hooks_list_);
  leaf->post_acc_grad_hooks_ = std::move(old.post_acc_grad_hooks_);
  WatchedLeaf& result = *leaf;
  parameter.unsafeGetTensorImpl()->set_autograd_meta(std::move(leaf));
  return result;
}

}  // namespace

RemoteGradients::Unwatched::Unwatched() { ++unwatched; }

RemoteGradients::Unwatched::~Unwatched() { --unwatched; }

void RemoteGradients::watch(const ModelTensors& model, OnRead on_read) {
  for (const ModelTensors::Entry& parameter : model.parameters()) {
    const bool is_remote = lacks_contents(parameter.tensor) && parameter.tensor.requires_grad();
    auto* leaf = dynamic_cast<WatchedLeaf*>(parameter.tensor.unsafeGetTensorImpl()->autograd_meta());
    if (leaf == nullptr && is_remote && !parameter.tensor.is_view()) leaf = &make_watched(parameter.tensor);
    if (leaf == nullptr) continue;
    leaf->is_remote = is_remote;
    if (std::exchange(leaf->on_read, on_read_) != on_read_) leaf->name = parameter.name();
  }
  *on_read_ = std::move(on_read);
}

void RemoteGradients::set_is_harmless(bool (*is_harmless)()) { front_is_harmless = is_harmless; }

}  // namespace pipewright
