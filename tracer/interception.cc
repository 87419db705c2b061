#include "tracer/interception.h"

#include <torch/library.h>

#include "ir/graph.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

thread_local Interceptor* current = nullptr;
thread_local bool synchronizes_norms = false;

c10::impl::LocalDispatchKeySet with_tracer_key() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.included_ = keys.included_.add(kTracerKey);
  keys.excluded_ = keys.excluded_.remove(kTracerKey);
  return keys;
}

void fallback(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard inner(kTracerKey);
  const OperatorInfo& op = OperatorInfo::of(handle);
  if (op.role != OperatorInfo::Role::kMetadata) {
    if (current != nullptr) return current->intercept(op, *stack);
    for (const at::Tensor& tensor : flatten_tensors(std::span(*stack).last(handle.schema().arguments().size()))) {
      if (lacks_contents(tensor)) refuse_stray(tensor, op.name + " was given");
    }
  }
  handle.callBoxed(stack);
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

}  // namespace pipewright
