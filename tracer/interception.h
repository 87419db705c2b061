// These classes hook the tracer into LibTorch's dispatcher.
#pragma once

#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "ir/operator_info.h"

namespace pipewright {

class Interceptor {
 public:
  // Replaces the operator's arguments, at the top of `stack`, by its results. Operators called from here run for real.
  virtual void intercept(const OperatorInfo& op, torch::jit::Stack& stack) = 0;

  // Unless this returns true, labelled tensors are moved to their devices first; see tensors/device_label.h.
  virtual bool takes_labels() const { return false; }

 protected:
  ~Interceptor() = default;
};

// While an Interception lives, every operator that this thread calls goes to `interceptor`.
class Interception {
 public:
  explicit Interception(Interceptor& interceptor);
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;
  ~Interception();

  // Returns whether this thread is inside a step function.
  static bool active();

 private:
  Interceptor* outer_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

// While this lives, the batch norms that this thread records take their statistics over all replicas.
class SynchronizedNorms {
 public:
  SynchronizedNorms();
  SynchronizedNorms(const SynchronizedNorms&) = delete;
  SynchronizedNorms& operator=(const SynchronizedNorms&) = delete;
  ~SynchronizedNorms();

  static bool active();

 private:
  bool outer_;
};

// What this thread records between these two calls is recomputed as one region. An inner region is part of the outer.
void enter_region();
void leave_region();
// Returns a number that no other region has had, or nothing outside a region.
std::optional<uint64_t> current_region();

}  // namespace pipewright
