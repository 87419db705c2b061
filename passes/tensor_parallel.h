// This pass turns a graph into one tensor-parallel rank's share of it, with a collective wherever a node needs an input
// in another form than it comes in. See split_flow.h for the forms.
//
// The backward needs no rules of its own, since each collective's is its transpose. So a rank has the whole gradient of
// a split or a partial value, but only one term of the gradient of a whole value. The loss is whole: each rank starts
// from its share of that gradient, and the gradients of whole parameters are summed over the ranks in their buckets.
#pragma once

#include <set>
#include <string>

#include "passes/pipeline.h"

namespace pipewright {

// Values keep their numbers, and get the types of this rank's parts. The graph's results are whole.
void distribute(Graph& graph, const PassOptions& options);

// Returns the names of the operators that every rank runs whole, on an input that it has had to gather.
std::set<std::string> whole_operators(const Graph& graph);

}  // namespace pipewright
