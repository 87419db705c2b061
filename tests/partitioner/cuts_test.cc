#include "partitioner/cuts.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <bit>
#include <random>

namespace pipewright {
namespace {

// Straight from the comments on OperatorGroup. Nothing if the stages are not contiguous, or break a pin, or one is
// empty.
std::optional<CutCost> bottleneck(const std::vector<OperatorGroup>& groups, const std::vector<StagePlace>& places,
                                  const std::vector<int>& stages) {
  if (stages.front() != 0 || stages.back() + 1 != std::ssize(places)) return std::nullopt;
  std::vector<CutCost> costs(places.size());
  for (size_t i = 0; i < groups.size(); ++i) {
    const int stage = stages[i];
    if (groups[i].pin.value_or(places[stage].partition) != places[stage].partition) return std::nullopt;
    costs[stage] += groups[i].work + groups[i].kept * places[stage].in_flight;
    for (const auto [previous, cost] : groups[i].repeats) costs[stage] += stages[previous] == stage ? 0 : cost;
    if (i == 0 || stages[i - 1] == stage) continue;
    if (stages[i - 1] != stage - 1) return std::nullopt;
    costs[stage - 1] += groups[i].cut;
    costs[stage] += groups[i].cut;
  }
  return std::ranges::max(costs);
}

std::optional<CutCost> exhaustive(const std::vector<OperatorGroup>& groups, const std::vector<StagePlace>& places) {
  std::optional<CutCost> least;
  std::vector<int> stages(groups.size());
  for (unsigned cuts = 0; cuts < 1u << (groups.size() - 1); ++cuts) {
    for (size_t i = 0; i < groups.size(); ++i) stages[i] = std::popcount(cuts & ((1u << i) - 1));
    if (const auto cost = bottleneck(groups, places, stages)) least = std::min(*cost, least.value_or(*cost));
  }
  return least;
}

TEST(Cuts, EqualExhaustiveSearch) {
  std::mt19937 random(3);
  const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
  int solvable = 0;
  for (int trial = 0; trial < 20000; ++trial) {
    std::vector<StagePlace> places(1 + below(5));
    const int partitions = 1 + below(places.size());
    for (int stage = 0; stage < std::ssize(places); ++stage) places[stage] = {stage % partitions, 1 + below(4)};
    // Each kind of cost is absent, small or dominant.
    const auto bound = [&] { return std::array{1, 4, 100}[below(3)]; };
    const int work = bound(), kept = bound(), cut = bound(), repeat = bound();
    std::vector<OperatorGroup> groups(1 + below(12));
    for (int i = 0; i < std::ssize(groups); ++i) {
      groups[i] = {.work = below(work), .kept = below(kept), .cut = i ? below(cut) : 0};
      for (int n = i ? below(3) : 0; n > 0; --n) groups[i].repeats.push_back({below(i), below(repeat)});
      if (below(12) == 0) groups[i].pin = below(partitions);
    }

    const std::optional<CutCost> expected = exhaustive(groups, places);
    const std::optional<Cuts> cuts = find_cuts(groups, places);
    ASSERT_EQ(cuts.has_value(), expected.has_value()) << "trial " << trial;
    if (!cuts) continue;
    ASSERT_EQ(cuts->bottleneck, expected) << "trial " << trial;
    ASSERT_EQ(bottleneck(groups, places, cuts->stages), expected) << "trial " << trial;
    ++solvable;
  }
  EXPECT_GT(solvable, 10000);
}

TEST(Cuts, StagesBesideADominantOneAreEven) {
  std::vector<OperatorGroup> groups(7, OperatorGroup{.work = 1});
  groups.back().work = 100;
  EXPECT_THAT(find_cuts(groups, std::vector<StagePlace>(4, {0, 1}))->stages, testing::ElementsAre(0, 0, 1, 1, 2, 2, 3));
}

}  // namespace
}  // namespace pipewright
