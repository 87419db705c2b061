#pragma once

#include <optional>
#include <vector>

#include "ir/builder.h"
#include "tensors/random.h"

namespace pipewright {

// A LossTerm says how one of Graph::loss_terms counts. The step's loss is a sum of pools, each the weighted mean of its
// terms over all microbatches. Pool 0 is weighted by rows; each term with a denominator of its own has a later pool.
struct LossTerm {
  double coefficient;
  int pool;
  bool differentiable;
};

// A Recording holds one recorded microbatch: a graph, and the numbers that go with it.
struct Recording {
  Graph graph;
  std::vector<at::Tensor> known;
  Digest known_digest;
  RandomKey random;

  std::vector<LossTerm> terms;
  std::vector<double> pool_weights;

  int latest_parameter = -1;
  // The engine should report each of these once. The first two are anchors (see Value).
  std::optional<int> first_read;
  std::optional<int> first_batch_norm;
  bool loss_is_sum = false;

  GraphBuilder builder() { return GraphBuilder(graph); }
};

}  // namespace pipewright
