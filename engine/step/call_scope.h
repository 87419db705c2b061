#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/InferenceMode.h>

#include "engine/parameters/remote_gradients.h"
#include "pipewright/error.h"
#include "tensors/modes.h"
#include "tracer/interception.h"

namespace pipewright {

// A scope surrounds every collective call, so that the engine's own tensor code does not depend on the caller's modes.
class CallScope {
 public:
  CallScope() : ordinary_(false), modes_(false, std::nullopt) {
    if (Interception::active()) {
      throw Error(
          "a collective call was made inside a step function. Make it before or after the step; the results of another "
          "model's run() can go into the batch.");
    }
  }

  // These two return the caller's modes, which the step function runs under.
  bool grad_mode() const { return grad_mode_; }
  std::optional<at::ScalarType> autocast() const { return autocast_; }

 private:
  bool grad_mode_ = at::GradMode::is_enabled();
  std::optional<at::ScalarType> autocast_ = ModeGuard::current_autocast();
  c10::InferenceMode ordinary_;
  ModeGuard modes_;
  RemoteGradients::Unwatched unwatched_;
};

}  // namespace pipewright
