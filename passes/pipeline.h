// The passes turn a recorded graph into the one that runs. pipeline.cc lists them in order.
#pragma once

#include <algorithm>
#include <span>

#include "ir/graph.h"
#include "passes/fusion.h"

namespace pipewright {

// This says which tensor-parallel rank a graph is for, and how each parameter is split.
struct TensorParallel {
  Share share;
  std::span<const std::optional<Split>> splits;
};

struct PassOptions {
  std::span<const NamedRule> rules;
  // Unless this is set, random operators must stay as they are, because the program has seen their draws.
  bool may_draw = true;
  bool on_gpu = false;
  TensorParallel tensor_parallel;

  bool has(std::string_view rewrite) const { return std::ranges::count(rules, rewrite, &NamedRule::name) > 0; }
};

// Runs every pass, and the verifier after each. The result depends only on the graph's structure and on the options,
// so it may be cached by those.
Graph run_passes(Graph graph, const PassOptions& options);

}  // namespace pipewright
