#include <absl/strings/str_join.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

#include "scheduler/simulator.h"
#include "tests/scheduler/workloads.h"

namespace pipewright {
namespace {

using enum Order;
using testing::ElementsAre;

double step_time(const Even& even, int cap) {
  return simulate(even.workload(), generate(even.workload(), {even.order, cap})).step_time;
}

TEST(Order, InterleavedWarmsUpThenTakesTurns) {
  EXPECT_THAT(lines(generate(Even{kInterleaved, 3, 4}.workload(), {kInterleaved, 5}), false),
              ElementsAre("0F0 0F1 0F2 0B0 0F3 0B1 0B2 0B3", "1F0 1F1 1B0 1F2 1B1 1F3 1B2 1B3",
                          "2F0 2B0 2F1 2B1 2F2 2B2 2F3 2B3"));
}

TEST(Order, EvenStagesTakeTheTextbookTime) {
  EXPECT_EQ(step_time({kInterleaved, 4, 8}, 6), (8 + 4 - 1) * 3);
  EXPECT_EQ(step_time({kSimple, 4, 8}, 1), (8 + 4 - 1) * 3);
  EXPECT_EQ(step_time({kForwardsOnly, 4, 8}, 1), 8 + 4 - 1);
  EXPECT_EQ(step_time({kInterleaved, 4, 8}, 1), 8 * 4 * 3);
  EXPECT_EQ(step_time({kInterleaved, 2, 8, 2}, 4), 8 * 3 + 3 / 2.0);
  EXPECT_EQ(step_time({kZeroBubble, 4, 8}, 4), 8 * 3 + 4 - 1);
  EXPECT_EQ(step_time({kZeroBubble, 4, 8, 2}, 6), 8 * 3 + (4 - 1) / 2.0);
}

TEST(Order, VirtualStagesLoopOrTurnBack) {
  const auto ranks = [](Order order) {
    std::string text;
    for (int stage = 0; stage < 9; ++stage) text += std::to_string(rank_of_stage(order, stage, 3));
    return text;
  };
  EXPECT_EQ(ranks(kInterleaved), "012012012");
  EXPECT_EQ(ranks(kZeroBubble), "012210012");
}

TEST(Order, StagesWithoutALinkRunSideBySide) {
  const Workload workload = Even{kInterleaved, 3, 1}.workload({{0, 2}, {1, 2}});
  EXPECT_EQ(simulate(workload, generate(workload, {kInterleaved, 5})).step_time, 2 * 3);
}

TEST(Messages, SendsFollowTheirProducerAndReceivesComeEarly) {
  EXPECT_THAT(lines(generate(Even{kInterleaved, 2, 2}.workload(), {kInterleaved, 4})),
              ElementsAre("0F0 0F0>1 0F1 0F1>1 0B0<1 0B0 0B1<1 0B1", "1F0<0 1F1<0 1F0 1B0 1B0>0 1F1 1B1 1B1>0"));
}

TEST(Messages, DoNotDependOnHowTheLinksAreListed) {
  const Even even{kZeroBubble, 4, 5};
  EXPECT_EQ(lines(generate(even.workload({{0, 1}, {0, 2}, {0, 3}, {2, 3}}), {kZeroBubble, 6})),
            lines(generate(even.workload({{2, 3}, {0, 3}, {0, 1}, {0, 2}}), {kZeroBubble, 6})));
}

TEST(Messages, NonePassBetweenStagesOfOneRank) {
  const Workload workload(2, {{0, 1}, {1, 1}, {0, 1}}, {{{0, 1}}, {{0, 2}}, {{1, 2}}}, 1);
  EXPECT_THAT(lines(generate(workload, {kForwardsOnly, 1})), ElementsAre("0F0 0F0>1 2F0<1 2F0", "1F0<0 1F0 1F0>2"));
}

// Random costs, a quarter of them zero, so that times tie.
void expect_every_order_sound(int ranks, int virtual_stages, int microbatches, const std::vector<Link>& links,
                              std::mt19937& random) {
  const auto cost = [&] { return static_cast<double>(random() % 4); };
  for (const Order order : {kForwardsOnly, kSimple, kInterleaved, kZeroBubble}) {
    std::vector<Workload::Stage> stages;
    for (int stage = 0; stage < ranks * virtual_stages; ++stage) {
      const Footprint bytes{.kept = 3, .weight_kept = static_cast<int64_t>(random() % 5)};
      stages.push_back({rank_of_stage(order, stage, ranks), cost(), cost(), cost(), bytes});
    }
    std::vector<Workload::Transfer> transfers;
    for (const Link link : links) transfers.push_back({link, {cost()}, {cost()}});
    const Workload workload(ranks, stages, transfers, microbatches);
    const int cap = 1 + static_cast<int>(random() % (2 * ranks + 1));

    const Schedule schedule = generate(workload, {order, cap});
    const Simulation simulation = simulate(workload, schedule);
    ASSERT_EQ(simulation.fault, "") << absl::StrJoin(lines(schedule), "\n");
    for (const Simulation::Rank& rank : simulation.ranks) {
      ASSERT_LE(rank.peak_microbatches, (order == kSimple ? microbatches : cap) + 1e-6);
      // Buffers and gradient sums rely on this.
      std::map<std::pair<int, Action::Kind>, int> next;
      for (const auto& [action, start, finish] : rank.timeline) {
        ASSERT_EQ(action.microbatch, (next[{action.stage, action.kind}]++));
      }
      ASSERT_EQ(next.size(),
                microbatches == 0 ? 0 : virtual_stages * (1 + (order != kForwardsOnly) + (order == kZeroBubble)));
    }
  }
}

template <class Take>
std::vector<Link> links_where(int stages, Take take) {
  std::vector<Link> links;
  for (int from = 0; from < stages; ++from) {
    for (int to = from + 1; to < stages; ++to) {
      if (take(to - from)) links.push_back({from, to});
    }
  }
  return links;
}

TEST(Soundness, EveryLinkSetOfFourStages) {
  std::mt19937 random(1);
  for (const int ranks : {1, 2, 4}) {
    for (uint32_t mask = 0; mask < 1U << 6; ++mask) {
      const std::vector<Link> links = links_where(4, [&, bit = 0](int) mutable { return mask >> bit++ & 1; });
      for (int microbatches = 0; microbatches <= 7; ++microbatches) {
        ASSERT_NO_FATAL_FAILURE(expect_every_order_sound(ranks, 4 / ranks, microbatches, links, random));
      }
    }
  }
}

TEST(Soundness, EverySizeUpToEightRanksFourVirtualStagesAnd32MicrobatchesWithSkips) {
  std::mt19937 random(2);
  for (int ranks = 1; ranks <= 8; ++ranks) {
    for (int virtual_stages = 1; virtual_stages <= 4; ++virtual_stages) {
      for (int microbatches = 1; microbatches <= 32; ++microbatches) {
        const int stages = ranks * virtual_stages;
        const auto links =
            links_where(stages, [&](int span) { return span == 1 ? random() % 8 > 0 : random() % stages < 2; });
        ASSERT_NO_FATAL_FAILURE(expect_every_order_sound(ranks, virtual_stages, microbatches, links, random));
      }
    }
  }
}

}  // namespace
}  // namespace pipewright
