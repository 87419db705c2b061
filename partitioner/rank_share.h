// Tensor parallelism, sharding and offloading change what a parameter or an operator costs one rank. The rest of the
// planner sees a trace with those changes made, and need not know of them.
#pragma once

#include "partitioner/cluster.h"
#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Throws an Error if the trace was recorded under another tensor_parallel_degree than the config's.
proto::Trace share_of_rank(proto::Trace trace, const proto::Config& resolved, const Cluster& cluster);

// Writes the numbers of replicas, tensor-parallel ranks and shards into the plan.
void set_degrees(proto::Plan& plan, const proto::Config& resolved, int ranks);

}  // namespace pipewright
