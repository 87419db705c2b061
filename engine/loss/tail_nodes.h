// These functions pick the nodes that a tail has to run, and say whether it can.
#pragma once

#include <absl/container/btree_set.h>

#include <optional>
#include <vector>

#include "engine/loss/tail.h"

namespace pipewright {

// These are the nodes of the tail that the loss and the injected gradients need.
struct TailNodes {
  using Values = absl::btree_set<ValueId>;

  // `is_whole` is set if the batch is one microbatch, so that no rows have to be joined.
  TailNodes(const Recording& recording, const RowAnalysis& analysis, bool is_whole);

  std::vector<const Node*> nodes;
  Values wanted;  // These are the roots and the nodes' inputs.
  std::vector<Tail::Injection> injections;
  std::optional<Cause> mixing;
};

bool makes_any(const Node& node, const TailNodes::Values& values);

// Layers belong to the body, and so do buffers that steps write to. These return the cause if the tail would hold one.
std::optional<Cause> find_layer(const Recording& recording, const RowAnalysis& analysis, const TailNodes& selection);
std::optional<Cause> find_mixing_inside(const Recording& recording, const RowAnalysis& analysis);

}  // namespace pipewright
