// Input that exceeds these sizes is refused. docs/config.md lists them.
#pragma once

#include <cstdint>

namespace pipewright::proto {

inline constexpr int kLargestJob = 1 << 20;  // The limit counts ranks.
inline constexpr int kMostMicrobatches = 1 << 16;
inline constexpr int kMostStagesOnARank = 64;
// `auto` tries at most this many stages on a rank.
inline constexpr int kMostAutoStagesOnARank = 4;
// The limit applies to one call of a step function.
inline constexpr int kMostOperators = 1'000'000;
// In one schedule, microbatches * (stages + links) may not exceed this.
inline constexpr int64_t kLargestStep = 1 << 22;

// Offloaded activations come back this many ahead of their use, and offloaded optimizer state in this many parts.
inline constexpr int kLoadedAhead = 4;
inline constexpr int kOffloadedParts = 16;

}  // namespace pipewright::proto
