#pragma once

#include <absl/functional/function_ref.h>

#include <span>

#include "ir/costs.h"
#include "proto/trace.pb.h"
#include "tensors/model_tensors.h"

namespace pipewright {

using CostsOf = absl::FunctionRef<std::vector<Cost>(std::span<const Node* const> nodes)>;

// Summarizes a graph for the partitioner. `costs_of` is asked about one node of each signature. The caller adds the
// costs of the optimizer and the batch, and prices what was not timed.
proto::Trace make_trace(const Graph& graph, const ModelTensors& model, CostsOf costs_of);

// Multiplies the operator's times, and the counts of its tasks.
void scale_work(proto::Trace::Operator& op, double factor);

proto::Hardware::Dtype dtype_of(at::ScalarType dtype);

}  // namespace pipewright
