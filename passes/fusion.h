// Replaces patterns of recorded operators with kernels.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "passes/matcher.h"
#include "proto/config.pb.h"

namespace pipewright {

struct NamedRule {
  std::string_view name;
  Rule* match;
};

// Those of the config's device that it leaves on. Throws an Error if it skips one that does not exist.
std::vector<NamedRule> rules_of(const proto::Config& config);

// Puts a kernel in the place of each pattern's last node, and drops the others unless something else needs them.
// Values keep their numbers and their meaning. See Matcher for `may_draw`.
void fuse(Graph& graph, std::span<const NamedRule> rules, bool may_draw);

}  // namespace pipewright
