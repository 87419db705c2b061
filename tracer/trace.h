#pragma once

#include <absl/functional/function_ref.h>

#include <span>

#include "proto/trace.pb.h"
#include "tracer/costs.h"
#include "tracer/model_tensors.h"

namespace pipewright {

// Sums up the given nodes of a graph for the partitioner. `cost` is asked once for each signature. What the optimizer,
// the batch and the links cost is left to the caller.
proto::Trace make_trace(const Graph& graph, std::span<const int> nodes, const ModelTensors& model,
                        absl::FunctionRef<Cost(const Node&)> cost);

}  // namespace pipewright
