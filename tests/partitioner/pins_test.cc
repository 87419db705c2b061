#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "tests/partitioner/traces.h"

namespace pipewright {
namespace {

using testing::AllOf;
using testing::HasSubstr;

constexpr char kManual[] = "auto_partition: false ";

// "wte", three layers, and a head that is tied to "wte".
proto::Trace tied() {
  return trace_of(
      {{"wte"}, {"h.0", {0}}, {"h.1", {1}}, {"h.2", {2}}, {.module = "head", .inputs = {3}, .tied_to = "wte"}});
}

// Two branches of two layers, and a layer that joins them.
proto::Trace towers() { return trace_of({{"a.0"}, {"a.1", {0}}, {"b.0"}, {"b.1", {2}}, {"join", {1, 3}}}); }

TEST(Pins, HoldWhileTheRestIsBalanced) {
  EXPECT_EQ(stages_of(plan_of(trace_of(chain(9)), 3, "pipeline: INTERLEAVED" + pin("h.1", 1))), "0 1 1 1 1 2 2 2 2");
}

TEST(Pins, CoverWholeNamesOnly) {
  EXPECT_EQ(stages_of(plan_of(trace_of(chain(12)), 2, "pipeline: INTERLEAVED" + pin("h.1", 0))),
            "0 0 0 0 0 0 1 1 1 1 1 1");
}

TEST(Pins, TheMostSpecificWins) {
  EXPECT_EQ(stages_of(plan_of(trace_of(chain(4)), 2, pin("h.0.weight", 0) + pin("h", 1))), "0 1 1 1");
}

TEST(Pins, MayGoAgainstTheOrderOfRecording) {
  EXPECT_EQ(stages_of(plan_of(towers(), 2, pin("a", 1) + pin("b", 0))), "1 1 0 0 1");
  EXPECT_EQ(stages_of(plan_of(towers(), 3, pin("a", 2))), "2 2 0 1 2");
  EXPECT_EQ(stages_of(plan_of(towers(), 4, pin("b", 0))), "1 2 0 0 3");
}

TEST(Pins, FixOnlyTheFirstUseOfATiedParameter) {
  EXPECT_EQ(stages_of(plan_of(tied(), 2, pin("wte", 0) + pin("h.1", 0))), "01 0 0 1");
}

TEST(Pins, OfATiedParameterFixItsFirstAndLastUse) {
  EXPECT_EQ(stages_of(plan_of(tied(), 2, kManual + pin("wte", 0) + pin("head", 1))), "01 0 0 0");
}

TEST(Pins, PlaceAParameterThatIsNeverUsed) {
  proto::Trace trace = trace_of(chain(2));
  trace.add_parameters()->add_names("spare.weight");
  EXPECT_EQ(stages_of(plan_of(trace, 2, pin("spare", 0))), "0 1 0");
}

TEST(Pins, ManualPlansStartAtTheDefaultAndFollowTheirInputs) {
  EXPECT_EQ(stages_of(plan_of(towers(), 2, kManual + pin("a.1", 1))), "0 1 0 0 1");
  EXPECT_EQ(stages_of(plan_of(towers(), 2, kManual + pin("a.0", 0) + "default_partition: 1")), "0 1 1 1 1");
}

TEST(Pins, AModuleThatRunsTwiceStaysAtItsPinInAManualPlan) {
  const proto::Trace trace = trace_of({{"cell"}, {"cell", {0}}, {"head", {1}}});
  EXPECT_EQ(stages_of(plan_of(trace, 2, kManual + pin("cell", 0) + "default_partition: 1")), "0 1");
}

TEST(Pins, AMisspeltPathIsRefusedWithTheNearest) {
  EXPECT_THAT(refusal_of(tied(), 2, pin("haed", 1)), AllOf(HasSubstr("\"haed\""), HasSubstr("Did you mean \"head\"?")));
  EXPECT_THAT(refusal_of({}, 1, pin("head", 0)), HasSubstr("no parameter at or below \"head\""));
}

TEST(Pins, ValuesMayNotFlowBackwards) {
  const proto::Trace trace = trace_of(chain(4));
  for (const char* mode : {"", kManual}) {
    EXPECT_THAT(refusal_of(trace, 2, mode + pin("h.1", 1) + pin("h.3", 0)),
                HasSubstr("\"h.3\" (pinned to partition 0) needs values from \"h.1\" (pinned to partition 1)"));
  }
  EXPECT_THAT(refusal_of(trace, 2, kManual + pin("h.3", 0) + "default_partition: 1"),
              HasSubstr("needs values from \"h.2\" (on partition 1, with no pin)"));
}

TEST(Pins, MayNotLeaveAPartitionEmpty) {
  const proto::Trace trace = trace_of(chain(4));
  EXPECT_THAT(refusal_of(trace, 3, pin("h.1", 0) + pin("h.2", 2)),
              AllOf(HasSubstr("partition 1 of 3 would be empty"), HasSubstr("\"h.1\""), HasSubstr("\"h.2\"")));
  EXPECT_THAT(refusal_of(trace, 2, kManual), AllOf(HasSubstr("partition 1 of 2 would be empty"), HasSubstr("\"h.3\"")));
  EXPECT_THAT(refusal_of(tied(), 2, pin("head", 1)), HasSubstr("\"wte\" (pinned to partition 1 through \"head\")"));
}

TEST(Pins, MayNotSplitAnOperator) {
  proto::Trace trace = trace_of(chain(3));
  trace.add_parameters()->add_names("h.1.bias");
  trace.mutable_operators(1)->add_uses()->set_parameter(3);
  EXPECT_THAT(refusal_of(trace, 2, pin("h.1", 0) + pin("h.1.bias", 1)),
              AllOf(HasSubstr("one operator"), HasSubstr("\"h.1\""), HasSubstr("\"h.1.bias\"")));
}

TEST(Pins, OnRandomGraphsAllHoldOrAreRefused) {
  std::mt19937 random(4);
  int planned = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const int partitions = 2 + random() % 3;
    std::vector<Layer> layers = chain(8);
    std::vector<int> pins(layers.size(), -1);
    std::string config = trial % 2 ? kManual : "";
    for (int i = 0; i < std::ssize(layers); ++i) {
      layers[i].inputs.clear();
      for (int n = i ? random() % 3 : 0; n > 0; --n) layers[i].inputs.push_back(random() % i);
      if (random() % 3 == 0) config += pin(layers[i].module, pins[i] = random() % partitions);
    }
    const proto::Trace trace = trace_of(layers);
    if (const std::string refusal = refusal_of(trace, partitions, config); !refusal.empty()) {
      ASSERT_THAT(refusal, testing::AnyOf(HasSubstr("would be empty"), HasSubstr("needs values from")));
      continue;
    }

    const proto::Plan plan = plan_of(trace, partitions, config);
    for (int i = 0; i < std::ssize(layers); ++i) {
      const int stage = plan.parameters(i).stages(0);
      if (pins[i] >= 0) {
        ASSERT_EQ(stage, pins[i]) << config;
      }
      for (const int input : layers[i].inputs) ASSERT_LE(plan.parameters(input).stages(0), stage) << config;
    }
    for (const proto::Plan::Stage& stage : plan.stages()) ASSERT_GT(stage.forward_seconds(), 0) << config;
    ++planned;
  }
  EXPECT_GT(planned, 500);
}

}  // namespace
}  // namespace pipewright
