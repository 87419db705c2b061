// Under fp16 the loss is multiplied by a large number, so that small gradients do not vanish on the way back. The
// number halves when a gradient overflows, and doubles after a long run in which none has.
#pragma once

#include "engine/transport/group.h"

namespace pipewright {

struct LossScale {
  double scale = 65536;
  int64_t steps = 0;  // This counts the steps since the scale last changed.

  // Takes the sum of the squares of this rank's gradients, and returns whether the gradients are finite on all ranks.
  // The call is collective.
  bool review(double squares, Group& world);
};

}  // namespace pipewright
