// Replaces patterns of recorded operators with kernels.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <string_view>
#include <vector>

#include "engine/rewrite/matcher.h"
#include "proto/config.pb.h"

namespace pipewright {

struct NamedRule {
  std::string_view name;
  Rule* match;
};

// Those of the config's device that it leaves on. Throws an Error if it skips one that does not exist.
std::vector<NamedRule> rules_of(const proto::Config& config);

// Returns the kernels, by node. Such a node keeps its operator as a name, but only the kernel can run it. Values keep
// their numbers and their meaning. See Matcher for `may_draw`.
absl::flat_hash_map<const Node*, Kernel> rewrite(Graph& graph, std::span<const NamedRule> rules, bool may_draw);

}  // namespace pipewright
