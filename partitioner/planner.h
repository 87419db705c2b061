// The planner turns a trace into a plan.
#pragma once

#include "partitioner/cluster.h"
#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Returns false if the trace has too few operators with parameters for the config's stages, or if they defy its pins.
bool can_cut_as_asked(const proto::Trace& trace, const proto::Config& resolved);

// Searches cuts, schedule, virtual stages and recomputation together, or reads the config's `plan_file`. The same
// arguments give the same plan. Throws an Error if the model cannot fill the stages, a pin cannot hold, or nothing fits
// in memory. `effort` scales the length of the search.
proto::Plan make_plan(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster,
                      double effort = 1);

}  // namespace pipewright
