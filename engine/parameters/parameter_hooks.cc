#include "engine/parameters/parameter_hooks.h"

#include <absl/strings/str_cat.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "launcher/failure.h"

namespace pipewright {
namespace {

void call_hook_of(const ModelTensors::Entry& parameter, absl::FunctionRef<void()> call) try { call(); } catch (...) {
  throw Error(
      absl::StrCat("a hook of parameter '", parameter.name(), "' failed. ", message_of(std::current_exception())));
}

}  // namespace

void call_gradient_hooks(const ParameterStore& store, int parameter, const at::Tensor& gradient) {
  const ModelTensors::Entry& entry = store.tensors()->parameters()[parameter];
  const auto& hooks = torch::autograd::impl::hooks(entry.tensor);
  if (hooks.empty()) return;
  const bool is_cut = store.parts().is_cut(parameter);
  at::Tensor whole = (is_cut ? store.parts().join(parameter, gradient) : gradient).to(entry.tensor.scalar_type());
  for (const auto& hook : hooks) call_hook_of(entry, [&] { whole = (*hook)({whole}).front(); });
  gradient.copy_(is_cut ? store.parts().cut(parameter, whole) : whole);
}

void call_accumulation_hooks(const ParameterStore& store, int parameter) {
  const ModelTensors::Entry& entry = store.tensors()->parameters()[parameter];
  if (const auto& hooks = torch::autograd::impl::post_acc_grad_hooks(entry.tensor))
    call_hook_of(entry, [&] { (*hooks)(entry.tensor); });
}

}  // namespace pipewright
