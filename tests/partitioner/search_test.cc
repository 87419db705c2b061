// The planner's choices of schedule, cuts and recomputation together.
#include <absl/strings/str_cat.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <iostream>
#include <random>
#include <regex>

#include "partitioner/dataflow.h"
#include "partitioner/estimate.h"
#include "partitioner/expectations.h"
#include "partitioner/placement.h"
#include "partitioner/planner.h"
#include "proto/config.h"
#include "tests/partitioner/traces.h"

namespace pipewright {
namespace {

using proto::Config;
using testing::AllOf;
using testing::HasSubstr;

int64_t peak_of(const proto::Plan& plan) {
  return peak_bytes(*std::ranges::max_element(plan.memory(), {}, peak_bytes));
}
int recomputed(const proto::Plan& plan) { return std::ranges::count_if(plan.stages(), &proto::Plan::Stage::recompute); }

// With skips, shared parameters, and transfers that matter.
proto::Trace random_trace(int size, std::mt19937& random) {
  std::vector<Layer> layers = chain(size);
  for (int i = 0; Layer& layer : layers) {
    layer.seconds = 0.01 * (1 + random() % 9);
    layer.parameter_bytes = (1 + random() % 20) << 20;
    layer.output_bytes = (1 + random() % 30) << 20;
    layer.kept_bytes = (1 + random() % 200) << 20;
    if (i > 1 && random() % 4 == 0) layer.inputs.push_back(random() % (i - 1));
    if (i > 1 && random() % 8 == 0) layer.tied_to = layers[random() % 2].module;
    ++i;
  }
  return trace_of(layers);
}

// Step time and peak of every cut, schedule and number of virtual stages; with `all_ways_to_fit`, also of every cap and
// every set of recomputed stages.
std::vector<std::pair<double, int64_t>> try_everything(const proto::Trace& trace, const Config& config,
                                                       bool all_ways_to_fit) {
  const Chain chain(trace, anchors_of(trace), Pins(trace, config), config.partitions(), true);
  const Estimator estimator(trace, chain, config, {config.partitions()});
  std::vector<std::pair<double, int64_t>> outcomes;
  for (unsigned mask = 0; mask < 1U << (chain.size() - 1); ++mask) {
    const int stages = std::popcount(mask) + 1;
    if (stages % config.partitions() != 0 || stages > 4 * config.partitions()) continue;
    Candidate candidate{.cuts = {0}, .keeps = std::vector(stages, Keeps::kAll)};
    for (int cut = 1; cut <= chain.size(); ++cut) {
      if (cut == chain.size() || (mask >> (cut - 1) & 1)) candidate.cuts.push_back(cut);
    }
    for (unsigned set = 0; set < (all_ways_to_fit ? 1U << stages : 1); ++set) {
      for (int stage = 0; stage < stages; ++stage)
        candidate.keeps[stage] = set >> stage & 1 ? Keeps::kInputs : Keeps::kAll;
      for (int cap = all_ways_to_fit ? 1 : config.active_microbatches(); cap <= config.active_microbatches(); ++cap) {
        for (const Config::Pipeline pipeline : {Config::SIMPLE, Config::INTERLEAVED, Config::ZERO_BUBBLE}) {
          candidate.pipeline = pipeline;
          candidate.active_microbatches = cap;
          const Estimate estimate = estimator.estimate(candidate);
          outcomes.emplace_back(estimate.step_seconds(), estimate.peak_bytes());
        }
      }
    }
  }
  std::ranges::sort(outcomes);
  return outcomes;
}

TEST(Search, IsWithinTwoPercentOfExhaustiveSearch) {
  std::mt19937 random(5);
  double worst = 1;
  for (int trial = 0; trial < 40; ++trial) {
    const int partitions = 2 + trial % 3;
    const std::string settings = absl::StrCat("partitions: ", partitions, " microbatches: ", 1 + random() % 8);
    const proto::Trace trace = random_trace(12, random);
    const auto outcomes = try_everything(trace, proto::resolve(proto::parse_config(settings), partitions), false);
    worst = std::max(worst, step_seconds(plan_of(trace, partitions, settings)) / outcomes.front().first);
  }
  std::cout << "worst ratio: " << worst << '\n';
  EXPECT_LE(worst, 1.02);
}

TEST(Search, IsWithinTwoPercentOfExhaustiveSearchUnderAMemoryLimit) {
  std::mt19937 random(6);
  double worst = 1;
  for (int trial = 0; trial < 20; ++trial) {
    const int partitions = 2 + trial % 2;
    const std::string settings = absl::StrCat("partitions: ", partitions, " microbatches: ", 2 + random() % 6);
    const proto::Trace trace = random_trace(7, random);
    const auto outcomes = try_everything(trace, proto::resolve(proto::parse_config(settings), partitions), true);
    const int64_t leanest = std::ranges::min(outcomes, {}, &std::pair<double, int64_t>::second).second;
    for (const double share : {0.0, 0.2, 0.5, 0.8}) {
      const int64_t limit = leanest + std::llround(share * (outcomes.front().second - leanest));
      const double best = std::ranges::find_if(outcomes, [&](const auto& o) { return o.second <= limit; })->first;
      const proto::Plan plan = plan_of(trace, partitions, absl::StrCat(settings, " memory_limit: ", limit));
      EXPECT_LE(peak_of(plan), limit);
      worst = std::max(worst, step_seconds(plan) / best);
    }
  }
  std::cout << "worst ratio: " << worst << '\n';
  EXPECT_LE(worst, 1.02);
}

TEST(Search, CostsEachOperatorOnTheStageThatWillRunIt) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<Layer> layers;
    for (int i = 0; i < 14; ++i) {
      layers.push_back(
          {.module = i % 4 == 0 || random() % 3 ? absl::StrCat("h.", random() % 6) : "", .seconds = 1e-6 * i});
      for (int n = i ? random() % 3 : 0; n > 0; --n) layers.back().inputs.push_back(random() % i);
    }
    const proto::Trace trace = trace_of(layers);
    const proto::Plan plan = plan_of(trace, 2, absl::StrCat("virtual_stages: ", 1 + trial % 2));
    const Placement placement(plan);
    std::vector<int> stage_of;
    std::vector<double> seconds(plan.stages_size());
    for (const proto::Trace::Operator& op : trace.operators()) {
      std::vector<int> inputs;
      std::vector<ParameterUse> uses;
      for (const int input : op.inputs()) inputs.push_back(stage_of[input]);
      for (const auto& use : op.uses()) uses.push_back({use.parameter(), use.ordinal()});
      seconds[stage_of.emplace_back(placement.assign(inputs, uses))] += op.backward_weight_seconds();
    }
    for (int i = 0; i < plan.stages_size(); ++i)
      ASSERT_NEAR(plan.stages(i).backward_weight_seconds(), seconds[i], 1e-12);
  }
}

TEST(Search, AVKeepsAHeavyTiedHeadWithItsEmbedding) {
  std::vector<Layer> layers = chain(8);
  layers.front().seconds = 0;
  layers.front().parameter_bytes = int64_t{8} << 30;
  layers.back().seconds = 6;
  layers.back().tied_to = "h.0";
  const proto::Plan plan = plan_of(trace_of(layers), 2, "microbatches: 8");
  EXPECT_EQ(plan.pipeline(), Config::ZERO_BUBBLE);
  EXPECT_THAT(Placement(plan).holders(0), testing::ElementsAre(0));
}

TEST(Search, PinsHoldOnVirtualStages) {
  const std::string config = "microbatches: 4 pipeline: ZERO_BUBBLE virtual_stages: 2";
  EXPECT_EQ(stages_of(plan_of(trace_of(chain(4)), 2, config + pin("h.1", 1) + pin("h.3", 0))), "0 1 2 3");
  EXPECT_THAT(refusal_of(trace_of(chain(4)), 2, config + pin("h.3", 1)), HasSubstr("no cut into 2 stages a partition"));
  EXPECT_THAT(refusal_of(trace_of(chain(3)), 2, config), AllOf(HasSubstr("virtual_stages=2"), HasSubstr("1 or less")));
}

TEST(Search, TransfersAndSumsAreSlowerBetweenMachines) {
  std::vector<Layer> layers = chain(2);
  for (Layer& layer : layers) layer.output_bytes = layer.parameter_bytes = int64_t{1} << 32;
  const auto plan = [&](std::string_view strategy, int ranks_per_machine) {
    const Config config =
        proto::parse_config(absl::StrCat("partitions=2,ddp=true,pipeline=simple,placement_strategy=", strategy));
    Cluster cluster{4};
    for (int rank = 0; ranks_per_machine > 0 && rank < 4; ++rank) cluster.machines.push_back(rank / ranks_per_machine);
    return make_plan(trace_of(layers), proto::resolve(config, 4), cluster).seconds();
  };
  EXPECT_EQ(plan("cluster", 2).pipeline(), plan("cluster", 0).pipeline());
  EXPECT_GT(plan("cluster", 2).reduce(), plan("cluster", 0).reduce());
  EXPECT_GT(plan("spread", 2).pipeline(), plan("spread", 0).pipeline());
}

proto::Trace heavy_activations() {
  std::vector<Layer> layers = chain(16);
  for (Layer& layer : layers) layer.kept_bytes = 100 << 20;
  return trace_of(layers);
}

TEST(Memory, RecomputationIsUsedOnlyAsFarAsNeeded) {
  const auto plan = [](std::string_view more) {
    return plan_of(heavy_activations(), 4, absl::StrCat("microbatches: 16 pipeline: INTERLEAVED ", more));
  };
  EXPECT_EQ(recomputed(plan("")), 0);
  EXPECT_EQ(recomputed(plan("optimize: MEMORY")), 0);
  EXPECT_EQ(recomputed(plan("recompute: ALWAYS")), 4);
  const proto::Plan tight = plan("memory_limit: '900MiB'");
  EXPECT_LE(peak_of(tight), 900 << 20);
  EXPECT_THAT(recomputed(tight), AllOf(testing::Gt(0), testing::Lt(4)));
  const proto::Plan never = plan("memory_limit: '900MiB' recompute: NEVER");
  EXPECT_LE(peak_of(never), 900 << 20);
  EXPECT_EQ(recomputed(never), 0);
  EXPECT_GT(step_seconds(never), step_seconds(tight));
}

TEST(Memory, IfNothingFitsTheErrorSaysWhatIsLargestAndWhatWould) {
  proto::Trace trace = heavy_activations();
  trace.mutable_parameters(5)->set_bytes(500 << 20);
  const std::string message = refusal_of(trace, 2, "microbatches: 4 memory_limit: '100MiB'");
  EXPECT_THAT(message, AllOf(HasSubstr("no plan fits in 100.0 MiB"), HasSubstr("\"h.5.weight\", of 500.0 MiB"),
                             HasSubstr("more partitions")));
  std::smatch advice;
  ASSERT_TRUE(std::regex_search(message, advice, std::regex("memory_limit=([0-9.]+[MG]iB)")));
  EXPECT_EQ(refusal_of(trace, 2, absl::StrCat("microbatches: 4 memory_limit: '", advice.str(1), "'")), "");
}

}  // namespace
}  // namespace pipewright
