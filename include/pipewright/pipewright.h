// Pipewright trains an unmodified LibTorch model across pipeline stages and replicas.
//
//   pw::World world = pw::World::join();
//   Gpt2 net(options);                                   // any torch::nn::Module
//   torch::optim::AdamW optimizer(net->parameters());    // any optimizer
//   pw::DistributedModel model(world, net.ptr(), pw::parse_config("microbatches=8"));
//   for (const Batch& batch : batches) {
//     model.train_step(batch, [&](const Batch& b) { return cross_entropy(net(b.ids), b.labels); });
//     model.update(optimizer);
//   }
#pragma once

#include "pipewright/batch.h"
#include "pipewright/checkpoint.h"
#include "pipewright/config.h"
#include "pipewright/deferred.h"
#include "pipewright/distributed_model.h"
#include "pipewright/error.h"
#include "pipewright/launch.h"
#include "pipewright/plan.h"
#include "pipewright/slice.h"
#include "pipewright/step.h"
#include "pipewright/trace.h"
#include "pipewright/verification.h"
#include "pipewright/world.h"

// A program with a `pw` of its own includes the headers above instead of this one.
namespace pw = pipewright;
