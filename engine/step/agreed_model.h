// The first thing that the ranks do with a model is to check that they all have the same one.
#pragma once

#include <torch/nn/module.h>

#include <memory>

#include "engine/transport/job.h"
#include "proto/config.pb.h"
#include "tensors/model_tensors.h"

namespace pipewright {

struct AgreedModel {
  proto::Config resolved;
  std::shared_ptr<ModelTensors> tensors;
};

// Throws an Error on every rank if a config or a module is wrong, or if they differ. The call is collective.
AgreedModel agree_on_model(Job& job, const torch::nn::Module* module, const proto::Config& config);

}  // namespace pipewright
