// This pass compiles the reductions of gradients into one rank's part of a schedule.
#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "scheduler/schedule.h"

namespace pipewright {

// The callback returns the buckets that the backward of a microbatch on a stage adds to. A bucket may come more than
// once.
using BucketsOf = absl::FunctionRef<std::vector<int>(int stage, int microbatch)>;

// Returns the actions with one reduction for each bucket, as soon after the last backward that adds to it as is safe.
//
// A reduction waits for ranks of other stages or replicas, and on NCCL it may hold up whatever is started after it. So
// none comes before the rank's last send or receive, and every rank has them in the order of the buckets. A rank
// without any microbatch still takes part in all of them.
std::vector<Action> add_reductions(std::span<const Action> actions, int buckets, BucketsOf buckets_of);

}  // namespace pipewright
