#include "tracer/meta_run.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "ir/operators.h"
#include "tracer/interception.h"

namespace pipewright {
namespace {

using torch::jit::Stack;

std::span<c10::IValue> arguments_in(const OperatorInfo& op, Stack& stack) {
  return std::span(stack).last(op.handle.schema().arguments().size());
}

void run_without_casts(const OperatorInfo& op, Stack& stack) {
  if (op.definition->shape == nullptr) return op.handle.callBoxed(stack);
  const Stack arguments = torch::jit::pop(stack, op.handle.schema().arguments().size());
  const bool differentiable =
      at::GradMode::is_enabled() &&
      std::ranges::any_of(flatten_tensors(arguments), [](const auto& t) { return t.defined() && t.requires_grad(); });
  for (const at::Tensor& result : op.definition->shape(arguments))
    stack.emplace_back(result.set_requires_grad(differentiable));
}

bool is_cast_by_autocast(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_floating_point() && tensor.scalar_type() != at::kDouble;
}

// An operator that autocast leaves alone may be made of others that it does not, as einsum is of bmm. So composite
// operators are followed down to their parts.
class MetaAutocast final : public Interceptor {
 public:
  explicit MetaAutocast(at::ScalarType reduced) : reduced_(reduced) {}

  void intercept(const OperatorInfo& op, Stack& stack) override {
    const bool has_autocast_kernel = op.handle.hasKernelForDispatchKey(c10::DispatchKey::AutocastCPU);
    const Precision precision = op.definition->precision;
    TORCH_CHECK(precision != Precision::kVaries && (precision != Precision::kAsGiven || !has_autocast_kernel));
    if (has_autocast_kernel || op.definition->shape != nullptr) {
      if (precision != Precision::kAsGiven) cast(arguments_in(op, stack), precision);
      return run_without_casts(op, stack);
    }
    constexpr c10::DispatchKey kComposite = c10::DispatchKey::CompositeImplicitAutograd;
    if (!op.handle.hasKernelForDispatchKey(kComposite)) return op.handle.callBoxed(stack);
    const Interception parts(*this);
    op.handle.callBoxedForDispatchKey(kComposite, stack);
  }

 private:
  void cast(std::span<c10::IValue> arguments, Precision precision) const {
    const bool any_full = std::ranges::any_of(flatten_tensors(arguments), [](const at::Tensor& tensor) {
      return tensor.defined() && tensor.scalar_type() == at::kFloat;
    });
    const bool is_full = precision == Precision::kFull || (precision == Precision::kWidest && any_full);
    for (c10::IValue& argument : arguments) {
      argument = map_tensors(argument, [&](const at::Tensor& tensor) {
        return is_cast_by_autocast(tensor) ? tensor.to(is_full ? at::kFloat : reduced_) : tensor;
      });
    }
  }

  at::ScalarType reduced_;
};

}  // namespace

void run_on_meta(const OperatorInfo& op, std::optional<at::ScalarType> autocast, Stack& stack) {
  autocast ? MetaAutocast(*autocast).intercept(op, stack) : run_without_casts(op, stack);
}

}  // namespace pipewright
