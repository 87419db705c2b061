#pragma once

#include "engine/device/rank_device.h"
#include "partitioner/placement.h"
#include "tensors/model_tensors.h"

namespace pipewright {

// Does what torch::nn::utils::clip_grad_norm_ does, over a whole pipeline, and counts each tied parameter once.
// Replicas have the same gradients, so they need not communicate.
double clip_gradients(const ModelTensors& model, const Placement& placement, Group& pipeline, const RankDevice& device,
                      double max_norm);

}  // namespace pipewright
