// The fusion pass replaces patterns of recorded operators with kernels.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "passes/matcher.h"
#include "proto/config.pb.h"

namespace pipewright {

// These rewrites have passes of their own.
inline constexpr std::string_view kLinear = "linear";
inline constexpr std::string_view kProjections = "projections";
inline constexpr std::string_view kRowPrograms = "row_programs";
inline constexpr std::string_view kResiduals = "residuals";
inline constexpr std::string_view kDeadRows = "dead_rows";

struct NamedRule {
  std::string_view name;
  Rule* match;  // This is null for a rewrite that another pass makes, or that the device lacks.
};

// Returns the rules that the config enables for its device. Throws an Error if it skips a rule that does not exist.
std::vector<NamedRule> rules_of(const proto::Config& config);

// Puts a kernel in the place of each pattern's last node, and drops the others unless something else needs them.
// Values keep their numbers and their meaning. See Matcher for `may_draw`.
void fuse(Graph& graph, std::span<const NamedRule> rules, bool may_draw);

}  // namespace pipewright
