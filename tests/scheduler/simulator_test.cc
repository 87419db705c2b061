#include "scheduler/simulator.h"

#include <gtest/gtest.h>

#include "tests/scheduler/workloads.h"

namespace pipewright {
namespace {

using enum Order;

// Spoils "1F0<0 1F1<0 1F0 1B0 1B0>0 1F1 1B1 1B1>0", the second rank of two, by moving one action.
std::string fault_after_moving(int from, int to) {
  const Workload workload = Even{kInterleaved, 2, 2}.workload();
  Schedule schedule = generate(workload, {kInterleaved, 4});
  std::vector<Action>& actions = schedule.ranks[1];
  const Action moved = actions[from];
  actions.erase(actions.begin() + from);
  actions.insert(actions.begin() + to, moved);
  return simulate(workload, schedule).fault;
}

TEST(Simulator, CatchesTwoRanksThatBothSend) { EXPECT_EQ(fault_after_moving(1, 4), "0F1>1 waits for ever"); }

TEST(Simulator, CatchesSwappedReceives) { EXPECT_EQ(fault_after_moving(1, 0), "0F0>1 lands in 1F1<0"); }

TEST(Simulator, CatchesAnActionBeforeItsInput) {
  EXPECT_EQ(fault_after_moving(2, 0), "1F0 runs before its input");
  EXPECT_EQ(fault_after_moving(4, 3), "1B0>0 runs before its input");
}

TEST(Simulator, CatchesAForgottenWeightGradient) {
  const Workload workload = Even{kZeroBubble, 2, 2}.workload();
  Schedule schedule = generate(workload, {kZeroBubble, 4});
  schedule.ranks[0].pop_back();
  EXPECT_EQ(simulate(workload, schedule).fault, "0W1 is left out");
}

TEST(Simulator, ThePeakIsWhatWaitsPlusWhatRuns) {
  const Workload::Stage costs{0, 1, 1, 1, {.forward = 110, .kept = 100, .backward = 130}};
  const auto peaks = [&](Order order) {
    const Workload workload = Even{order, 2, 5, 1, costs}.workload();
    const Simulation simulation = simulate(workload, generate(workload, {order, 4}));
    return std::pair(simulation.ranks[0].peak_bytes, simulation.ranks[1].peak_bytes);
  };
  EXPECT_EQ(peaks(kInterleaved), std::pair(int64_t{230}, int64_t{130}));
  EXPECT_EQ(peaks(kSimple), std::pair(int64_t{530}, int64_t{530}));
  EXPECT_EQ(peaks(kForwardsOnly), std::pair(int64_t{110}, int64_t{110}));
}

TEST(Simulator, AMessageTakesRoomFromItsReceiveUntilItsUse) {
  const Workload workload(2, {{0, 1}, {1, 10}}, {{{0, 1}, {0, 7}}}, 4);
  EXPECT_EQ(simulate(workload, generate(workload, {kForwardsOnly, 1})).ranks[1].peak_bytes, 3 * 7);
}

}  // namespace
}  // namespace pipewright
