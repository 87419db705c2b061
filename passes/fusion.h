// The fusion pass replaces patterns of recorded operators with kernels.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "passes/matcher.h"
#include "proto/config.pb.h"

namespace pipewright {

inline constexpr std::string_view kDeadRows = "dead_rows";

struct NamedRule {
  std::string_view name;
  Rule* match;  // This is null for kDeadRows, which matches no pattern.
};

// Returns the rules that the config enables for its device. Throws an Error if it skips a rule that does not exist.
std::vector<NamedRule> rules_of(const proto::Config& config);

// Puts a kernel in the place of each pattern's last node, and drops the others unless something else needs them.
// Values keep their numbers and their meaning. See Matcher for `may_draw`.
void fuse(Graph& graph, std::span<const NamedRule> rules, bool may_draw);

}  // namespace pipewright
