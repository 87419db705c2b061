#include "tracer/interception.h"

#include <torch/library.h>

#include "ir/graph.h"
#include "tensors/device_label.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

thread_local Interceptor* current = nullptr;
thread_local bool synchronizes_norms = false;
thread_local int open_regions = 0;
thread_local uint64_t regions_so_far = 0;

c10::impl::LocalDispatchKeySet with_tracer_key() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = keys.included_.add(kTracerKey);
  keys.excluded_ = keys.excluded_.remove(kTracerKey);
  return keys;
}

void fallback(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner(kTracerKey);
  const OperatorInfo& op = OperatorInfo::of(handle);
  if (op.role == OperatorInfo::Role::kMetadata) return handle.callBoxed(stack);
  if (current == nullptr || !current->takes_labels()) {
    for (const at::Tensor& tensor : flatten_tensors(op.arguments_in(*stack))) {
      if (current == nullptr && lacks_contents(tensor)) refuse_stray(tensor, op.name + " was given");
      honour_label(tensor);
    }
  }
  current != nullptr ? current->intercept(op, *stack) : handle.callBoxed(stack);
}

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>());
}

}  // namespace

Interception::Interception(Interceptor& interceptor)
    : outer_(std::exchange(current, &interceptor)), keys_(with_tracer_key()) {}

Interception::~Interception() { current = outer_; }

bool Interception::active() { return current != nullptr; }

SynchronizedNorms::SynchronizedNorms() : outer_(std::exchange(synchronizes_norms, true)) {}

SynchronizedNorms::~SynchronizedNorms() { synchronizes_norms = outer_; }

bool SynchronizedNorms::active() { return synchronizes_norms; }

void enter_region() { regions_so_far += open_regions++ == 0 ? 1 : 0; }

void leave_region() { --open_regions; }

std::optional<uint64_t> current_region() { return open_regions > 0 ? std::optional(regions_so_far) : std::nullopt; }

}  // namespace pipewright
