// Against the bubble rates in Qi, Wan, Huang and Lin, "Zero Bubble Pipeline Parallelism", Tables 5 and 9.
#include <gtest/gtest.h>

#include "scheduler/simulator.h"
#include "tests/scheduler/workloads.h"

namespace pipewright {
namespace {

constexpr struct Published {
  int stages, microbatches;
  double forward, backward_input, backward_weight, latency;
  double one_f_one_b, zb_1p, zb_2p;
} kPublished[] = {
    {8, 24, 18.522, 18.086, 9.337, 0.601, .2431, .1585, .0433},
    {8, 32, 18.513, 18.086, 9.331, 0.626, .1985, .1242, .0039},
    {8, 64, 18.546, 18.097, 9.321, 0.762, .1240, .0674, .0026},
    {8, 24, 29.718, 29.444, 19.927, 0.527, .2347, .1323, .0029},
    {8, 32, 29.802, 29.428, 19.530, 0.577, .1898, .1045, .0022},
    {8, 64, 29.935, 29.621, 19.388, 0.535, .1091, .0554, .0010},
    {16, 48, 11.347, 11.248, 8.132, 0.377, .2552, .1397, .0066},
    {16, 64, 11.307, 11.254, 8.101, 0.379, .2082, .1088, .0054},
    {16, 128, 11.325, 11.308, 8.109, 0.378, .1251, .0576, .0028},
};
constexpr double kLastDigit = 0.00005;

// A microbatch holds two bytes, and `weight_kept` of them once it only waits for its weight gradient.
double rate(const Published& row, Order order, int virtual_stages, int cap, int weight_kept = 2) {
  const Workload::Stage costs{
      0, row.forward, row.backward_input, row.backward_weight, {.kept = 2, .weight_kept = weight_kept}};
  const Workload workload = Even{order, row.stages, row.microbatches, virtual_stages, costs, row.latency}.workload();
  const Simulation simulation = simulate(workload, generate(workload, {order, cap}));
  EXPECT_EQ(simulation.fault, "");
  for (const Simulation::Rank& rank : simulation.ranks) EXPECT_LE(rank.peak_microbatches, cap);
  return simulation.bubble_rate;
}

TEST(BubbleRate, InterleavedIsThatOf1F1B) {
  for (const Published& row : kPublished) {
    EXPECT_NEAR(rate(row, Order::kInterleaved, 1, row.stages), row.one_f_one_b, kLastDigit);
  }
}

TEST(BubbleRate, ZeroBubbleMatchesZb1pAtItsMemory) {
  for (const Published& row : kPublished) {
    EXPECT_LE(rate(row, Order::kZeroBubble, 1, row.stages), row.zb_1p + kLastDigit);
    EXPECT_LE(rate(row, Order::kZeroBubble, 1, row.stages, 1), row.zb_1p + kLastDigit);
  }
}

// ZB-2p puts off more weight gradients than it has room for whole microbatches, so it too counts them as less.
TEST(BubbleRate, ZeroBubbleMatchesZb2pAtTwiceThat) {
  for (const Published& row : kPublished) {
    EXPECT_LE(rate(row, Order::kZeroBubble, 1, 2 * row.stages, 1), row.zb_2p + 0.005);
  }
}

TEST(BubbleRate, TheVShapeBeatsZb1pAndMatchesZb2pEvenIfNothingIsFreedEarly) {
  for (const Published& row : kPublished) {
    EXPECT_LE(rate(row, Order::kZeroBubble, 2, row.stages), 0.65 * row.zb_1p);
    EXPECT_LE(rate(row, Order::kZeroBubble, 2, 2 * row.stages), row.zb_2p + 0.005);
  }
}

}  // namespace
}  // namespace pipewright
