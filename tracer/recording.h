#pragma once

#include <optional>
#include <span>
#include <vector>

#include "tracer/graph.h"
#include "tracer/random.h"

namespace pipewright {

// How one of Graph::loss_terms counts. The step's loss is a sum of pools, each the weighted mean of its terms over all
// microbatches. Pool 0 is weighted by rows; each term with a denominator of its own has a later pool.
struct LossTerm {
  double coefficient;
  int pool;
  bool differentiable;
};

// One microbatch, recorded: a graph, and the numbers that go with it.
struct Recording {
  Graph graph;
  std::vector<at::Tensor> known;
  Digest known_digest;
  RandomKey random;

  std::vector<LossTerm> terms;
  std::vector<double> pool_weights;

  int latest_parameter = -1;
  // What the engine should say once. The first two are anchors (see Value).
  std::optional<int> first_read;
  std::optional<int> first_batch_norm;
  bool loss_is_sum = false;

  // Both add to the graph's structure digest.
  ValueId add_source(Value::Source source, int index, TensorType type, int ordinal = 0);
  // Gives the node a new value for each type that is present.
  const Node& add_node(Node node, std::span<const std::optional<TensorType>> output_types);
};

}  // namespace pipewright
