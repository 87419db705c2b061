// Under fp16 the loss is multiplied by a large number, so that small gradients do not vanish on the way back. The
// number halves when a gradient overflows, and doubles after a long run in which none has.
#pragma once

#include "engine/transport/group.h"
#include "tracer/model_tensors.h"

namespace pipewright {

struct LossScale {
  double scale = 65536;
  int64_t steps = 0;  // since it last changed

  // Collective, once the gradients are unscaled. Returns whether all are finite on every rank.
  bool review(const ModelTensors& model, Group& world);
};

}  // namespace pipewright
