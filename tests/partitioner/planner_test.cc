#include "partitioner/planner.h"

#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "partitioner/expectations.h"
#include "partitioner/table.h"
#include "tests/partitioner/traces.h"

namespace pipewright {
namespace {

using testing::AllOf;
using testing::HasSubstr;

// With one stage on each partition.
proto::Plan cut(const proto::Trace& trace, int partitions, std::string_view config = "") {
  const bool names_pipeline = config.find("pipeline") != std::string_view::npos;
  return plan_of(trace, partitions, absl::StrCat(config, names_pipeline ? "" : " pipeline: INTERLEAVED"));
}

TEST(Planner, BalancesTimeAndNotLayerCounts) {
  std::vector<Layer> layers = chain(6);
  layers.back().seconds = 5;
  EXPECT_EQ(stages_of(cut(trace_of(layers), 2)), "0 0 0 0 0 1");
}

TEST(Planner, AvoidsCuttingAWideValue) {
  std::vector<Layer> layers = chain(6);
  layers[2].output_bytes = layers[3].output_bytes = int64_t{1} << 32;
  EXPECT_EQ(stages_of(cut(trace_of(layers), 2)), "0 0 1 1 1 1");
}

TEST(Planner, CountsASkipAtEveryCutThatItCrosses) {
  std::vector<Layer> layers = chain(6);
  layers[1].output_bytes = int64_t{1} << 32;
  layers[3].inputs.push_back(1);
  EXPECT_EQ(stages_of(cut(trace_of(layers), 2)), "0 0 0 0 1 1");
}

TEST(Planner, AnOperatorWithoutParametersStaysWithItsInputs) {
  const proto::Plan plan = cut(trace_of({{"a"}, {"b"}, {"", {0}, 10}, {"c", {1, 2}}}), 2);
  EXPECT_EQ(stages_of(plan), "0 1 1");
  EXPECT_EQ(plan.stages(0).backward_weight_seconds(), 11);
  EXPECT_EQ(plan.stages(1).backward_weight_seconds(), 2);
}

TEST(Planner, MemoryWeightMovesFromTimeToMemory) {
  std::vector<Layer> layers = chain(10);
  layers.front().parameter_bytes *= 9;
  const proto::Trace trace = trace_of(layers);
  EXPECT_EQ(stages_of(cut(trace, 2, "microbatches: 32")), "0 0 0 0 0 1 1 1 1 1");
  EXPECT_EQ(stages_of(cut(trace, 2, "microbatches: 32 memory_weight: 0.1")), "0 0 0 0 0 1 1 1 1 1");
  EXPECT_EQ(stages_of(cut(trace, 2, "microbatches: 32 memory_weight: 0.8")), "0 1 1 1 1 1 1 1 1 1");
  EXPECT_EQ(stages_of(cut(trace, 2, "microbatches: 32 optimize: MEMORY")), "0 1 1 1 1 1 1 1 1 1");
}

TEST(Planner, AFrozenParameterHasNoOptimizerState) {
  proto::Trace trace = trace_of(chain(5));
  for (const int frozen : {0, 1, 2, 3}) trace.mutable_parameters(frozen)->set_trainable(false);
  EXPECT_EQ(stages_of(cut(trace, 2, "optimize: MEMORY")), "0 0 0 0 1");
}

TEST(Planner, EarlyStagesHoldMoreMicrobatchesAndSoFewerLayers) {
  std::vector<Layer> layers = chain(6);
  for (Layer& layer : layers) layer.kept_bytes = 1 << 20;
  const proto::Trace trace = trace_of(layers);
  EXPECT_EQ(stages_of(cut(trace, 2, "optimize: MEMORY microbatches: 8")), "0 0 1 1 1 1");
  EXPECT_EQ(stages_of(cut(trace, 2, "optimize: MEMORY microbatches: 8 pipeline: SIMPLE")), "0 0 0 1 1 1");
}

TEST(Planner, CutsALargeModelEvenly) {
  const proto::Plan plan = cut(trace_of(chain(100'000)), 64);
  for (const proto::Plan::Stage& stage : plan.stages())
    EXPECT_NEAR(stage.backward_weight_seconds(), 100'000 / 64.0, 0.5);
}

TEST(Planner, CutsAModelWithoutCostsEvenly) {
  std::vector<Layer> layers = chain(6);
  for (Layer& layer : layers) layer.seconds = 0;
  EXPECT_EQ(stages_of(cut(trace_of(layers), 3)), "0 0 1 1 2 2");
}

TEST(Planner, ASkippedOrdinalGoesWithTheUseBeforeIt) {
  proto::Trace trace = trace_of({{"cell"}, {"cell", {0}}});
  trace.mutable_operators(0)->mutable_uses(0)->set_ordinal(1);
  trace.mutable_operators(1)->mutable_uses(0)->set_ordinal(4);
  EXPECT_EQ(stages_of(cut(trace, 2)), "00001");
}

TEST(Planner, AnUnusedParameterJoinsItsNearestNeighbour) {
  proto::Trace trace = trace_of(chain(7));
  for (const int unused : {0, 2, 3, 4, 6}) trace.mutable_operators(unused)->clear_uses();
  EXPECT_EQ(stages_of(cut(trace, 2)), "0 0 0 0 1 1 1");
}

TEST(Planner, OnePartitionTakesAnyModel) {
  EXPECT_EQ(cut({}, 1).stages_size(), 1);
  EXPECT_EQ(cut(trace_of({{""}}), 1).stages(0).backward_weight_seconds(), 1);
  proto::Trace idle = trace_of(chain(2));
  idle.clear_operators();
  EXPECT_EQ(stages_of(cut(idle, 1, "auto_partition: false")), "0 0");
}

TEST(Planner, TooManyPartitionsAreRefusedWithWhatWouldWork) {
  EXPECT_EQ(stages_of(cut(trace_of(chain(3)), 3)), "0 1 2");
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
    return computations(make_schedule(cut(trace_of(chain(2)), 2, config), links, 3, backward).ranks[0]);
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
  EXPECT_EQ(to_string(cut(trace_of(layers), 2, "microbatches: 8" + pin("h.1", 1))),
            "Plan: 2 partitions x 1 replica\n"
            "  stage  partition  modules             parameters  time\n"
            "      0          0  wte .. h.0             3.0 MiB   40%\n"
            "      1          1  h.1 .. head (tied)     3.0 MiB   60%\n"
            "Tied: wte.weight = head.weight (3.0 MiB) on partitions 0, 1\n"
            "Schedule: interleaved, 8 microbatches, at most 4 active\n"
            "Expected: 78.00 s a step, and a peak of 14.0 MiB on partition 0\n");
}

TEST(Table, EscapesControlCharactersInNames) {
  EXPECT_THAT(to_string(cut(trace_of({{"a\x1b[2J"}}), 1)), HasSubstr("a\\x1b[2J"));
}

}  // namespace
}  // namespace pipewright
