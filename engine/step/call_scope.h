#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "engine/device/accelerator.h"
#include "engine/parameters/remote_gradients.h"
#include "pipewright/error.h"
#include "tensors/model_tensors.h"
#include "tensors/modes.h"
#include "tracer/interception.h"

namespace pipewright {

// A scope surrounds every collective call, so that the engine's own tensor code does not depend on the caller's modes.
class CallScope {
 public:
  CallScope() : ordinary_(false), modes_(false) {
    if (Interception::active()) {
      throw Error(
          "a collective call was made inside a step function. Make it before or after the step; the results of another "
          "model's run() can go into the batch.");
    }
  }

  // This one is for a call that reads or writes the model's buffers.
  explicit CallScope(ModelTensors& model) : CallScope() { buffers_.emplace(model); }

  // These return the caller's modes, which the step function runs under.
  bool grad_mode() const { return grad_mode_; }
  std::optional<at::ScalarType> autocast(at::Device device) const { return device.is_cpu() ? on_cpu_ : on_gpu_; }

 private:
  bool grad_mode_ = at::GradMode::is_enabled();
  std::optional<at::ScalarType> on_cpu_ = autocast_dtype(at::kCPU);
  std::optional<at::ScalarType> on_gpu_ = autocast_dtype(Accelerator::get() ? Accelerator::get()->type() : at::kCPU);
  c10::InferenceMode ordinary_;
  ModeGuard modes_;
  RemoteGradients::Unwatched unwatched_;
  std::optional<ModelTensors::BuffersOnHost> buffers_;
};

}  // namespace pipewright
