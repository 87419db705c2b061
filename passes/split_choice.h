// This analysis chooses how tensor-parallel ranks split each parameter.
//
// A product whose other factor arrives split along the summed axis takes its weight in rows to match. Any other takes
// it in columns, which leaves its result split for the operators after it. Megatron's pairs of layers and its split
// heads follow from that. If the result is sliced later, as packed queries, keys and values are, each slice becomes a
// segment. The choice affects speed and memory only: any graph is exact under any splits.
#pragma once

#include <string>

#include "ir/graph.h"

namespace pipewright {

struct SplitChoice {
  std::optional<Split> split;
  std::string why_whole;
};

// The graph is as it was recorded. The result has an entry for each of the model's parameters.
std::vector<SplitChoice> choose_splits(const Graph& graph, int parameters, int ranks);

}  // namespace pipewright
