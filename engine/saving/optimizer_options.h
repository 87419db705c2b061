// These functions save and restore an optimizer's kind and options, in the form that a checkpoint holds.
#pragma once

#include <torch/optim/optimizer.h>

#include "proto/checkpoint.pb.h"

namespace pipewright {

// Of options that LibTorch does not define, only the learning rate is known. Those of a ForeignOptimizer are
// in its GlobalState instead.
proto::Checkpoint::Optimizer describe_optimizer(const torch::optim::Optimizer& optimizer);

// Throws an Error unless `saved` is of the same kind, with as many groups.
void check_same_optimizer(const torch::optim::Optimizer& optimizer, const proto::Checkpoint::Optimizer& saved);
void restore_options(torch::optim::Optimizer& optimizer, const proto::Checkpoint::Optimizer& saved);

}  // namespace pipewright
