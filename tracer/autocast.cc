#include "tracer/autocast.h"

#include "ir/graph.h"
#include "ir/operators.h"
#include "tensors/modes.h"
#include "tracer/interception.h"

namespace pipewright {
namespace {

using torch::jit::Stack;
using enum Precision;

constexpr c10::DispatchKey kComposite = c10::DispatchKey::CompositeImplicitAutograd;

bool is_eligible(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

void call_by_shape_rule(const OperatorInfo& op, Stack& stack) {
  const Stack arguments = torch::jit::pop(stack, op.handle.schema().arguments().size());
  const bool differentiable =
      at::GradMode::is_enabled() &&
      std::ranges::any_of(flatten_tensors(arguments), [](const auto& t) { return t.defined() && t.requires_grad(); });
  for (const at::Tensor& result : op.definition->shape(arguments))
    stack.emplace_back(result.set_requires_grad(differentiable));
}

// An operator that autocast leaves alone may be made of others that it does not, as the CPU's einsum is of bmm. So
// composite operators are followed down to their parts.
class Caller final : public Interceptor {
 public:
  Caller(std::optional<Autocast> autocast, bool on_meta) : autocast_(autocast), on_meta_(on_meta) {}

  bool call(const OperatorInfo& op, Stack& stack) && {
    intercept(op, stack);
    return had_effect_;
  }

  void intercept(const OperatorInfo& op, Stack& stack) override {
    if (!autocast_) return call_as_given(op, stack);
    const Precision precision = op.precision(*autocast_);
    had_effect_ |= precision != kAsGiven || op.is_custom();
    const auto cast = [](const at::Tensor& tensor, at::ScalarType dtype) { return tensor.to(dtype); };
    if (apply_autocast(op, *autocast_, op.arguments_in(stack), cast)) return call_as_given(op, stack);

    if (precision == kAsGiven && op.handle.hasKernelForDispatchKey(kComposite)) {
      const Interception parts(*this);
      return op.handle.callBoxedForDispatchKey(kComposite, stack);
    }
    // LibTorch's autocast passes meta tensors by.
    TORCH_CHECK(!on_meta_ || precision == kAsGiven);
    const Tensors tensors = flatten_tensors(op.arguments_in(stack));
    const auto* on_device =
        std::ranges::find_if(tensors, [](const at::Tensor& t) { return t.defined() && !t.is_cpu(); });
    const AutocastGuard native(on_meta_ || on_device == tensors.end() ? at::kCPU : on_device->device().type(),
                               autocast_->dtype);
    op.handle.callBoxed(stack);
  }

 private:
  void call_as_given(const OperatorInfo& op, Stack& stack) const {
    on_meta_&& op.definition->shape != nullptr ? call_by_shape_rule(op, stack) : op.handle.callBoxed(stack);
  }

  std::optional<Autocast> autocast_;
  bool on_meta_;
  bool had_effect_ = false;
};

}  // namespace

bool apply_autocast(const OperatorInfo& op, Autocast autocast, std::span<c10::IValue> arguments, Cast cast) {
  const Precision precision = op.precision(autocast);
  if (precision == kVaries) return false;
  if (precision == kAsGiven)
    return op.definition->shape != nullptr || (!op.is_custom() && !op.handle.hasKernelForDispatchKey(kComposite));
  if (precision == kFullResult) {
    c10::IValue& dtype = arguments[op.handle.schema().argumentIndexWithName("dtype").value()];
    if (dtype.isNone() && is_eligible(arguments[0].toTensor())) dtype = at::kFloat;
    return true;
  }

  const auto is_full = [](const at::Tensor& tensor) { return tensor.defined() && tensor.scalar_type() == at::kFloat; };
  const bool widens =
      precision == kFull || (precision == kWidest && std::ranges::any_of(flatten_tensors(arguments), is_full));
  const at::ScalarType dtype = widens ? at::kFloat : autocast.dtype;
  for (c10::IValue& argument : arguments) {
    if (!may_hold_tensors(argument)) continue;
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return is_eligible(tensor) && tensor.scalar_type() != dtype ? cast(tensor, dtype) : tensor;
    });
  }
  return true;
}

bool call_under(std::optional<Autocast> autocast, const OperatorInfo& op, Stack& stack) {
  return Caller(autocast, /*on_meta=*/false).call(op, stack);
}

bool call_on_meta_under(std::optional<Autocast> autocast, const OperatorInfo& op, Stack& stack) {
  return Caller(autocast, /*on_meta=*/true).call(op, stack);
}

}  // namespace pipewright
