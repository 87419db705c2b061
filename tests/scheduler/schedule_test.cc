#include "scheduler/schedule.h"

#include <absl/strings/str_join.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "scheduler/generators.h"
#include "scheduler/messages.h"
#include "scheduler/timeline.h"
#include "tests/scheduler/blocking_transport.h"

namespace pipewright {
namespace {

using enum Action::Kind;
using testing::ElementsAre;

std::vector<std::string> lines(const Schedule& schedule) {
  std::vector<std::string> text;
  for (const std::vector<Action>& actions : schedule.ranks) {
    text.push_back(absl::StrJoin(actions, " ", [](std::string* out, const Action& a) { *out += to_string(a); }));
  }
  return text;
}

std::vector<int> up_to(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

std::vector<Link> chain(int stages) {
  std::vector<Link> links;
  for (int stage = 1; stage < stages; ++stage) links.push_back({stage - 1, stage});
  return links;
}

// A forward takes one second and a backward two.
Workload even(int stages, const std::vector<Link>& links, int microbatches) {
  std::vector<Workload::Stage> costs;
  for (const int stage : up_to(stages)) costs.push_back({stage, 1, 1, 1});
  return Workload(stages, costs, links, microbatches);
}

Schedule interleaved(const Workload& workload, int cap) {
  return order_training(workload, one_forward_one_backward(workload.stages(), cap));
}

std::vector<int> microbatches_of(const std::vector<Action>& actions, Action::Kind kind) {
  std::vector<int> microbatches;
  for (const Action& action : actions) {
    if (action.kind == kind) microbatches.push_back(action.microbatch);
  }
  return microbatches;
}

int peak_in_flight(const std::vector<Action>& actions) {
  int peak = 0;
  for (int live = 0; const Action& action : actions) {
    live += (action.kind == kForward) - (action.kind == kBackward);
    peak = std::max(peak, live);
  }
  return peak;
}

// Without `in_flight`, forwards only.
void expect_sound(const Workload& workload, const std::vector<Link>& links, const std::vector<int>& in_flight) {
  const bool backward = !in_flight.empty();
  const int microbatches = workload.microbatches();
  const Schedule schedule =
      add_messages(workload, backward ? order_training(workload, in_flight) : order_forwards(workload));
  ASSERT_EQ(run_on_blocking_transport(schedule, up_to(workload.stages()), links), "")
      << absl::StrJoin(lines(schedule), "\n");

  size_t total = 0;
  for (const int stage : up_to(workload.stages())) {
    const std::vector<Action>& actions = schedule.ranks[stage];
    ASSERT_EQ(microbatches_of(actions, kForward), up_to(microbatches));
    ASSERT_EQ(microbatches_of(actions, kBackward), up_to(backward ? microbatches : 0));
    if (backward) ASSERT_EQ(peak_in_flight(actions), std::min(in_flight[stage], microbatches));
    total += actions.size();
  }
  ASSERT_EQ(total, (workload.stages() + 2 * links.size()) * microbatches * (backward ? 2 : 1));
}

// Random costs, a quarter of them zero, so that finish times tie.
void expect_every_schedule_sound(int stages, const std::vector<Link>& links, int microbatches, std::mt19937& random) {
  const auto cost = [&] { return static_cast<double>(random() % 4); };
  std::vector<Workload::Stage> costs;
  for (const int stage : up_to(stages)) costs.push_back({stage, cost(), cost(), cost()});
  const Workload workload(stages, costs, links, microbatches);
  expect_sound(workload, links, {});
  expect_sound(workload, links, std::vector<int>(stages, microbatches));
  for (const int cap : {1, 2, stages + 2}) expect_sound(workload, links, one_forward_one_backward(stages, cap));
}

std::vector<Link> links_in(uint32_t mask, int stages) {
  std::vector<Link> links;
  for (int from = 0; from < stages; ++from) {
    for (int to = from + 1; to < stages; ++to, mask >>= 1) {
      if (mask & 1) links.push_back({from, to});
    }
  }
  return links;
}

TEST(Order, InterleavedWarmsUpThenTakesTurns) {
  EXPECT_THAT(lines(interleaved(even(3, chain(3), 4), 5)),
              ElementsAre("0F0 0F1 0F2 0B0 0F3 0B1 0B2 0B3", "1F0 1F1 1B0 1F2 1B1 1F3 1B2 1B3",
                          "2F0 2B0 2F1 2B1 2F2 2B2 2F3 2B3"));
}

TEST(Order, TheCapShortensTheWarmUp) { EXPECT_THAT(one_forward_one_backward(4, 2), ElementsAre(2, 2, 2, 1)); }

TEST(Timeline, EvenStagesTakeTheTextbookTime) {
  const Workload workload = even(4, chain(4), 8);
  EXPECT_EQ(time_actions(workload, interleaved(workload, 6)).back().finish, (8 + 4 - 1) * 3);
  EXPECT_EQ(time_actions(workload, order_training(workload, std::vector(4, 8))).back().finish, (8 + 4 - 1) * 3);
  EXPECT_EQ(time_actions(workload, order_forwards(workload)).back().finish, 8 + 4 - 1);
  EXPECT_EQ(time_actions(workload, interleaved(workload, 1)).back().finish, 8 * 4 * 3);
}

TEST(Timeline, StagesWithoutALinkRunSideBySide) {
  const Workload workload = even(3, {{0, 2}, {1, 2}}, 1);
  EXPECT_EQ(time_actions(workload, interleaved(workload, 5)).back().finish, 2 * 3);
}

TEST(Messages, SendsFollowTheirProducerAndReceivesComeEarly) {
  const Workload workload = even(2, chain(2), 2);
  EXPECT_THAT(lines(add_messages(workload, interleaved(workload, 4))),
              ElementsAre("0F0 0F0>1 0F1 0F1>1 0B0<1 0B0 0B1<1 0B1", "1F0<0 1F1<0 1F0 1B0 1B0>0 1F1 1B1 1B1>0"));
}

TEST(Messages, EveryLinkSetOfUpToFourStagesIsSafe) {
  std::mt19937 random(1);
  for (int stages = 1; stages <= 4; ++stages) {
    for (uint32_t mask = 0; mask < 1u << stages * (stages - 1) / 2; ++mask) {
      for (int microbatches = 0; microbatches <= 7; ++microbatches) {
        ASSERT_NO_FATAL_FAILURE(expect_every_schedule_sound(stages, links_in(mask, stages), microbatches, random));
      }
    }
  }
}

TEST(Messages, RandomLinkSetsOfEightStagesAreSafe) {
  std::mt19937 random(2);
  for (int microbatches = 1; microbatches <= 32; ++microbatches) {
    ASSERT_NO_FATAL_FAILURE(expect_every_schedule_sound(8, links_in(random(), 8), microbatches, random));
  }
}

TEST(Messages, AStepWithoutCostsIsSafe) {
  const std::vector<Link> links = {{0, 1}, {0, 2}, {1, 2}};
  const Workload workload(3, {{0, 0, 0, 0}, {1, 0, 0, 0}, {2, 0, 0, 0}}, links, 5);
  expect_sound(workload, links, one_forward_one_backward(3, 5));
}

TEST(Messages, DoNotDependOnHowTheLinksAreListed) {
  const Workload sorted = even(4, {{0, 1}, {0, 2}, {0, 3}, {2, 3}}, 5);
  const Workload shuffled = even(4, {{2, 3}, {0, 3}, {0, 1}, {0, 3}, {0, 2}}, 5);
  EXPECT_EQ(lines(add_messages(sorted, interleaved(sorted, 6))),
            lines(add_messages(shuffled, interleaved(shuffled, 6))));
}

TEST(Messages, NonePassBetweenStagesOfOneRank) {
  const std::vector<Link> links = {{0, 1}, {0, 2}, {1, 2}};
  const Workload workload(2, {{0, 1, 1, 1}, {1, 1, 1, 1}, {0, 1, 1, 1}}, links, 1);
  const Schedule schedule = add_messages(workload, order_forwards(workload));
  EXPECT_THAT(lines(schedule), ElementsAre("0F0 0F0>1 2F0<1 2F0", "1F0<0 1F0 1F0>2"));
  EXPECT_EQ(run_on_blocking_transport(schedule, std::vector{0, 1, 0}, links), "");
}

// Each case spoils the schedule of SendsFollowTheirProducerAndReceivesComeEarly, by moving one action of rank 1.
std::string fault_after_moving(int from, int to) {
  const Workload workload = even(2, chain(2), 2);
  Schedule schedule = add_messages(workload, interleaved(workload, 4));
  std::vector<Action>& actions = schedule.ranks[1];
  const Action moved = actions[from];
  actions.erase(actions.begin() + from);
  actions.insert(actions.begin() + to, moved);
  return run_on_blocking_transport(schedule, up_to(2), chain(2));
}

TEST(BlockingTransport, CatchesTwoRanksThatBothSend) { EXPECT_EQ(fault_after_moving(1, 4), "deadlock at 0F1>1"); }

TEST(BlockingTransport, CatchesSwappedReceives) { EXPECT_EQ(fault_after_moving(1, 0), "0F0>1 lands in 1F1<0"); }

TEST(BlockingTransport, CatchesAnActionBeforeItsInput) { EXPECT_EQ(fault_after_moving(2, 0), "1F0 runs before 1F0<0"); }

}  // namespace
}  // namespace pipewright
