// A sketch estimates a layout's step from sums over its trace, as if the stages were perfectly balanced. It makes no
// cuts and no schedule, so thousands of layouts can be sketched, and only the best of them planned.
#pragma once

#include "partitioner/cluster.h"
#include "proto/trace.pb.h"

namespace pipewright {

struct Sketch {
  double seconds;
  // This is the leanest peak over the memory limit, or 1 if the layout fits.
  double excess;
  bool recomputes;
  // A rank has this much that it could offload.
  double optimizer_bytes;
  double activation_bytes;

  // One that fits comes before any that does not.
  bool is_better_than(const Sketch& other) const {
    return excess != other.excess ? excess < other.excess : seconds < other.seconds;
  }
};

// The cost is O(operators + parameters).
Sketch sketch(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster);

}  // namespace pipewright
