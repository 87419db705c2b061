// The tail is the end of a batch's graph, from the last values that microbatches can compute apart to the loss. It runs
// once for the batch, on every rank:
//
//   microbatches' terms ─join─► pools ─inner nodes─► totals ─combine with the other parts─► outer nodes ─► loss
//
// Inner nodes work on the batch's joined rows, and most losses have none. A loss that is a weighted sum of means has no
// tail at all: each pool is then the mean of its terms over all parts, and the loss is the sum of the pools.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "engine/loss/part.h"
#include "engine/loss/row_analysis.h"
#include "pipewright/step.h"
#include "tensors/model_tensors.h"

namespace pipewright {

struct Tail {
  // An Input is a value that is put together from shares.
  struct Input {
    ValueId value;
    Spread spread;
  };
  // This is an argument, of the node that makes `result`, that may be another number in the whole batch.
  struct Number {
    ValueId result;
    int argument;
  };
  // The backward starts from `value` too, with the known gradient that a torch::autograd::Function gives it.
  struct Injection {
    ValueId value;
    ValueId gradient;
  };

  // The graph has the tail's nodes alone, the inner ones first. The derivations run before them.
  Recording recording;
  size_t inner_nodes = 0;
  std::vector<Input> pools;
  std::vector<Input> totals;
  std::vector<Input> known_totals;
  std::vector<Number> numbers;
  std::vector<Injection> injections;
  // If the program gave a function of its outputs, that stands in for the nodes, and the totals have these names.
  JoinedLoss function;
  std::vector<std::string> names;

  Part part;  // The totals have no values yet.
  // The gradients of a linear tail are known before any forward has run.
  bool is_linear = false;
  // This is set if more parts would change all those gradients by one factor.
  bool scales_alike = false;
  // If this is set, the tail mixes rows, so it cannot see other parts. Its one total is then the loss.
  std::optional<Cause> mixing;

  // Returns the bytes of the pools, the values and their gradients.
  int64_t bytes() const;
};

// Finds the tail of the recording, and gives each microbatch the terms that it needs. The recording is of the whole
// batch, or of the first microbatch if it left no doubt. If the tail would hold a layer of the model, or the
// microbatches lack what it needs, the result is the cause.
std::variant<Tail, Cause> cut_tail(const Recording& recording, const RowAnalysis& analysis,
                                   std::span<Recording* const> microbatches);

// Returns the weight of a value that a node of the body has reduced, in a mean over microbatches.
double weight_of(const Recording& recording, ValueId value, const Spread& spread);

}  // namespace pipewright
