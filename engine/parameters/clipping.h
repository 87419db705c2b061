#pragma once

#include "engine/device/rank_device.h"
#include "partitioner/placement.h"
#include "tensors/model_tensors.h"

namespace pipewright {

// torch::nn::utils::clip_grad_norm_ over a whole pipeline, with each tied parameter counted once. Replicas have the
// same gradients, so they need not talk.
double clip_gradients(const ModelTensors& model, const Placement& placement, Group& pipeline, const RankDevice& device,
                      double max_norm);

}  // namespace pipewright
