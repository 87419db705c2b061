// Sizes past which input is refused. docs/config.md lists them.
#pragma once

#include <cstdint>

namespace pipewright::proto {

inline constexpr int kLargestJob = 1 << 20;  // ranks
inline constexpr int kMostMicrobatches = 1 << 16;
inline constexpr int kMostStagesOnARank = 64;
// What `auto` tries.
inline constexpr int kMostAutoStagesOnARank = 4;
// In one call of a step function.
inline constexpr int kMostOperators = 1'000'000;
// Microbatches times stages and links: what one schedule may hold.
inline constexpr int64_t kLargestStep = 1 << 22;

}  // namespace pipewright::proto
