// This analysis finds the nodes that may be given any finite numbers.
//
// A dead row holds such numbers in place of its true ones, and its gradient is zero. A node that made a NaN of them, as
// x / x.norm() does of zeros, would pass that on to the gradient of a weight that all rows share.
#pragma once

#include <vector>

#include "ir/graph.h"

namespace pipewright {

// The vector is indexed by node. It is true if the node's results and derivatives are finite, whatever finite numbers
// the matrix products before it give. For the root in an RMS norm, that follows from the signs of its terms.
std::vector<bool> find_total_nodes(const Graph& graph);

}  // namespace pipewright
