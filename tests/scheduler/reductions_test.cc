#include "scheduler/reductions.h"

#include <absl/strings/str_join.h>
#include <gmock/gmock.h>

namespace pipewright {
namespace {

using enum Action::Kind;

// Stage 2 adds to bucket 0, and stage 0 to bucket 1. Nothing here adds to bucket 2.
std::string with_reductions(const std::vector<Action>& actions) {
  const auto buckets_of = [](int stage, int) { return std::vector{stage == 2 ? 0 : 1}; };
  return absl::StrJoin(add_reductions(actions, 3, buckets_of), " ",
                       [](std::string* text, const Action& action) { *text += to_string(action); });
}

TEST(Reductions, StartAfterTheLastBackwardThatAddsToTheirBucket) {
  EXPECT_EQ(with_reductions({{kBackward, 2, 0}, {kBackward, 2, 1}, {kBackward, 0, 0}, {kBackward, 0, 1}}),
            "2B0 2B1 R0 0B0 0B1 R1 R2");
  EXPECT_EQ(with_reductions(
                {{kBackwardInput, 2, 0}, {kBackwardInput, 0, 0}, {kBackwardWeights, 2, 0}, {kBackwardWeights, 0, 0}}),
            "2I0 0I0 2W0 R0 0W0 R1 R2");
}

TEST(Reductions, NeverComeBeforeAMessage) {
  EXPECT_EQ(
      with_reductions({{kBackward, 2, 0}, {kSendGradients, 2, 0, 1}, {kReceiveGradients, 0, 0, 1}, {kBackward, 0, 0}}),
      "2B0 2B0>1 0B0<1 R0 0B0 R1 R2");
}

TEST(Reductions, KeepTheOrderOfTheBucketsOnEveryRank) {
  EXPECT_EQ(with_reductions({{kBackward, 0, 0}, {kBackward, 2, 0}}), "0B0 2B0 R0 R1 R2");
  EXPECT_EQ(with_reductions({}), "R0 R1 R2");
}

}  // namespace
}  // namespace pipewright
