// With `offload_optimizer`, the optimizer's state stays in pinned host memory, and comes to the GPU a part at a time.
// One part is updated while the next arrives and the last leaves.
#pragma once

#include <torch/optim/optimizer.h>

#include "engine/device/mesh.h"

namespace pipewright {

inline bool offloads_state(const Mesh& mesh) {
  return mesh.config().offload_optimizer() && !mesh.device().get().is_cpu();
}

// Does what step_optimizer does, and drops the gradients. The optimizer must treat each element on its own, since it is
// stepped once for each part. The state is all on the host when the call returns.
void step_offloaded(torch::optim::Optimizer& optimizer, at::Device device);

}  // namespace pipewright
