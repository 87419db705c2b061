#include "partitioner/planner.h"

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <limits>
#include <random>

#include "partitioner/costs.h"
#include "partitioner/dataflow.h"
#include "tests/partitioner/traces.h"

namespace pipewright {
namespace {

using testing::AllOf;
using testing::HasSubstr;

TEST(Planner, BalancesTimeAndNotLayerCounts) {
  std::vector<Layer> layers = chain(6);
  layers.back().seconds = 5;
  EXPECT_EQ(stages_of(plan_of(trace_of(layers), 2)), "0 0 0 0 0 1");
}

TEST(Planner, AvoidsCuttingAWideValue) {
  std::vector<Layer> layers = chain(6);
  layers[2].output_bytes = layers[3].output_bytes = int64_t{1} << 32;
  EXPECT_EQ(stages_of(plan_of(trace_of(layers), 2)), "0 0 1 1 1 1");
}

TEST(Planner, CountsASkipAtEveryCutThatItCrosses) {
  std::vector<Layer> layers = chain(6);
  layers[1].output_bytes = int64_t{1} << 32;
  layers[3].inputs.push_back(1);
  EXPECT_EQ(stages_of(plan_of(trace_of(layers), 2)), "0 0 0 0 1 1");
}

TEST(Planner, AnOperatorWithoutParametersStaysWithItsInputs) {
  const proto::Plan plan = plan_of(trace_of({{"a"}, {"b"}, {"", {0}, 10}, {"c", {1, 2}}}), 2);
  EXPECT_EQ(stages_of(plan), "0 1 1");
  EXPECT_EQ(plan.stages(0).forward_seconds(), 11);
  EXPECT_EQ(plan.stages(1).forward_seconds(), 2);
}

TEST(Planner, MemoryWeightMovesFromTimeToMemory) {
  std::vector<Layer> layers = chain(10);
  layers.front().parameter_bytes *= 9;
  const proto::Trace trace = trace_of(layers);
  EXPECT_EQ(stages_of(plan_of(trace, 2, "optimize: SPEED")), "0 0 0 0 0 1 1 1 1 1");
  EXPECT_EQ(stages_of(plan_of(trace, 2, "memory_weight: 0.4")), "0 0 0 0 1 1 1 1 1 1");
  EXPECT_EQ(stages_of(plan_of(trace, 2, "optimize: MEMORY")), "0 1 1 1 1 1 1 1 1 1");
}

TEST(Planner, AFrozenParameterHasNoOptimizerState) {
  proto::Trace trace = trace_of(chain(5));
  for (const int frozen : {0, 1, 2, 3}) trace.mutable_parameters(frozen)->set_trainable(false);
  EXPECT_EQ(stages_of(plan_of(trace, 2, "optimize: MEMORY")), "0 0 0 0 1");
}

TEST(Planner, EarlyStagesHoldMoreMicrobatchesAndSoFewerLayers) {
  std::vector<Layer> layers = chain(6);
  for (Layer& layer : layers) layer.kept_bytes = 1 << 20;
  const proto::Trace trace = trace_of(layers);
  EXPECT_EQ(stages_of(plan_of(trace, 2, "optimize: MEMORY microbatches: 8")), "0 0 1 1 1 1");
  EXPECT_EQ(stages_of(plan_of(trace, 2, "optimize: MEMORY microbatches: 8 pipeline: SIMPLE")), "0 0 0 1 1 1");
}

// The worst stage's time, or its memory, as describe_stages reports them.
double worst_stage(const proto::Plan& plan, bool memory) {
  const std::vector<int> in_flight = microbatches_in_flight(plan, plan.microbatches());
  double worst = 0;
  for (int i = 0; i < plan.stages_size(); ++i) {
    const proto::Plan::Stage& stage = plan.stages(i);
    worst = std::max(worst, memory ? stage.state_bytes() + stage.kept_bytes() * in_flight[i] : stage.forward_seconds());
  }
  return worst;
}

// `plan` again, with stages 1 and 2 beginning at these anchors.
proto::Plan recut(const proto::Trace& trace, proto::Plan plan, int first, int second) {
  for (proto::Plan::Stage& stage : *plan.mutable_stages()) stage.Clear();
  for (proto::Plan::Parameter& parameter : *plan.mutable_parameters()) parameter.clear_stages();
  for (int i = 0; const int op : anchors_of(trace)) {
    plan.mutable_parameters(trace.operators(op).uses(0).parameter())->add_stages((i >= first) + (i >= second));
    ++i;
  }
  describe_stages(trace, plan);
  return plan;
}

TEST(Planner, EqualsExhaustiveSearchOnGraphsWithBranchesAndSharedParameters) {
  std::mt19937 random(5);
  for (int trial = 0; trial < 400; ++trial) {
    std::vector<Layer> layers;
    for (int i = 0; i < 14; ++i) {
      Layer layer{.module = i % 5 == 0 || random() % 3 ? absl::StrCat("h.", random() % 6) : "",
                  .seconds = 1.0 + random() % 9,
                  .parameter_bytes = static_cast<int64_t>(random() % 1000),
                  .kept_bytes = static_cast<int64_t>(random() % 300)};
      for (int n = i ? random() % 3 : 0; n > 0; --n) layer.inputs.push_back(random() % i);
      layers.push_back(layer);
    }
    const proto::Trace trace = trace_of(layers);
    const bool memory = trial % 2;
    const proto::Plan plan = plan_of(trace, 3, memory ? "microbatches: 4 optimize: MEMORY" : "");

    double least = std::numeric_limits<double>::infinity();
    for (int second = 2; second < std::ssize(anchors_of(trace)); ++second) {
      for (int first = 1; first < second; ++first) {
        least = std::min(least, worst_stage(recut(trace, plan, first, second), memory));
      }
    }
    ASSERT_EQ(worst_stage(plan, memory), least) << "trial " << trial;
  }
}

TEST(Planner, CutsALargeModelEvenly) {
  const proto::Plan plan = plan_of(trace_of(chain(100'000)), 64);
  for (const proto::Plan::Stage& stage : plan.stages()) EXPECT_NEAR(stage.forward_seconds(), 100'000 / 64.0, 0.5);
}

TEST(Planner, CutsAModelWithoutCostsEvenly) {
  std::vector<Layer> layers = chain(6);
  for (Layer& layer : layers) layer.seconds = 0;
  EXPECT_EQ(stages_of(plan_of(trace_of(layers), 3)), "0 0 1 1 2 2");
}

TEST(Planner, ASkippedOrdinalGoesWithTheUseBeforeIt) {
  proto::Trace trace = trace_of({{"cell"}, {"cell", {0}}});
  trace.mutable_operators(0)->mutable_uses(0)->set_ordinal(1);
  trace.mutable_operators(1)->mutable_uses(0)->set_ordinal(4);
  EXPECT_EQ(stages_of(plan_of(trace, 2)), "00001");
}

TEST(Planner, AnUnusedParameterJoinsItsNearestNeighbour) {
  proto::Trace trace = trace_of(chain(7));
  for (const int unused : {0, 2, 3, 4, 6}) trace.mutable_operators(unused)->clear_uses();
  EXPECT_EQ(stages_of(plan_of(trace, 2)), "0 0 0 0 1 1 1");
}

TEST(Planner, OnePartitionTakesAnyModel) {
  EXPECT_EQ(plan_of({}, 1).stages_size(), 1);
  EXPECT_EQ(plan_of(trace_of({{""}}), 1).stages(0).forward_seconds(), 1);
  proto::Trace idle = trace_of(chain(2));
  idle.clear_operators();
  EXPECT_EQ(stages_of(plan_of(idle, 1, "auto_partition: false")), "0 0");
}

TEST(Planner, TooManyPartitionsAreRefusedWithWhatWouldWork) {
  EXPECT_EQ(stages_of(plan_of(trace_of(chain(3)), 3)), "0 1 2");
  EXPECT_THAT(refusal_of(trace_of(chain(3)), 4),
              AllOf(HasSubstr("partitions=4"), HasSubstr("at most 3"), HasSubstr("partitions=2,ddp=true")));
  EXPECT_THAT(refusal_of({}, 2), HasSubstr("at most 1"));
}

std::string computations(const std::vector<Action>& actions) {
  std::string text;
  for (const Action& action : actions) text += action.peer < 0 ? to_string(action).substr(1) : "";
  return text;
}

TEST(MakeSchedule, FollowsThePlanWithTheMicrobatchesOfTheStep) {
  const auto first_rank = [](std::string_view config, bool backward) {
    const std::vector<Link> links = {{0, 1}};
    return computations(make_schedule(plan_of(trace_of(chain(2)), 2, config), links, 3, backward).ranks[0]);
  };
  EXPECT_EQ(first_rank("", true), "F0F1B0F2B1B2");
  EXPECT_EQ(first_rank("active_microbatches: 1", true), "F0B0F1B1F2B2");
  EXPECT_EQ(first_rank("pipeline: SIMPLE", true), "F0F1F2B0B1B2");
  EXPECT_EQ(first_rank("", false), "F0F1F2");
}

TEST(Table, ShowsStagesTiesAndTheSchedule) {
  std::vector<Layer> layers = {{"wte"}, {"h.0", {0}}, {"h.1", {1}}, {"head", {2}, 2}};
  layers.front().parameter_bytes = 3 << 20;
  layers.back().tied_to = "wte";
  layers[1].kept_bytes = 1 << 20;
  EXPECT_EQ(to_string(plan_of(trace_of(layers), 2, "microbatches: 8" + pin("h.1", 1))),
            "Plan: 2 partitions x 1 replica\n"
            "  stage  modules             parameters  time      memory\n"
            "      0  wte .. h.0             3.0 MiB   40%    14.0 MiB\n"
            "      1  h.1 .. head (tied)     3.0 MiB   60%    12.0 MiB\n"
            "Tied: wte.weight = head.weight (3.0 MiB) on partitions 0, 1\n"
            "Schedule: interleaved, 8 microbatches, at most 2 in flight\n");
}

TEST(Table, EscapesControlCharactersInNames) {
  EXPECT_THAT(to_string(plan_of(trace_of({{"a\x1b[2J"}}), 1)), HasSubstr("a\\x1b[2J"));
}

}  // namespace
}  // namespace pipewright
