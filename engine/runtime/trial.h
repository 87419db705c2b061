// A trial runs nodes one at a time on made-up inputs, as a stage would, to see what they cost.
#pragma once

#include <span>
#include <vector>

#include "ir/costs.h"
#include "tensors/model_tensors.h"
#include "tensors/random.h"

namespace pipewright {

// The subject holds the graph that the tried nodes belong to, and what they need to run.
struct TrialSubject {
  const Graph& graph;
  const std::vector<at::Tensor>& known;
  RandomKey random;
  const ModelTensors& model;
  at::Device device;
};

// Memory is measured, since which tensors autograd saves is known to nobody else. The meta device will do for that, and
// does no work. If `timed`, the times are the mean of several runs. An operator that fails on made-up inputs has only
// its counted cost, and so has a custom one unless it is `timed`, since it may have effects of its own.
std::vector<Cost> try_nodes(const TrialSubject& subject, std::span<const Node* const> nodes, bool timed);

}  // namespace pipewright
