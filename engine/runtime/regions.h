// Regions says which values a forward drops, and which nodes make them again for the backward.
//
// A region is a run of nodes. Those that the program has marked are always regions. The rest of the graph is cut where
// little is live, so that the values at the cuts and the largest region take the least memory together; for a stack of
// layers that gives one region for every layer or few. A value is dropped if only its own region reads it.
#pragma once

#include <span>
#include <vector>

#include "ir/graph.h"
#include "partitioner/placement.h"

namespace pipewright {

struct Regions {
  // The values in `sent` leave their stage, and so are not dropped. The result is the same on all tensor-parallel
  // ranks.
  Regions(const Graph& graph, Keeps keeps, std::span<const ValueId> sent = {});

  bool runs_again(const Node& node) const;

  std::vector<int> of_node;      // A node that is in none has kNoRegion.
  std::vector<bool> is_dropped;  // This is indexed by value.
};

}  // namespace pipewright
