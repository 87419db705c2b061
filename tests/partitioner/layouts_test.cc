#include <gmock/gmock.h>

#include "partitioner/expectations.h"
#include "partitioner/layout_search.h"
#include "partitioner/survey.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/profiles.h"
#include "tests/partitioner/traces.h"

namespace pipewright {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

constexpr int64_t kMib = 1 << 20;

// Eight layers of 8 MiB, with Adam's state, on a batch of 16 rows in microbatches of one.
proto::Trace layers(double seconds) {
  std::vector<Layer> all = chain(8);
  for (Layer& layer : all) {
    layer.seconds = seconds;
    layer.parameter_bytes = 8 * kMib;
    layer.output_bytes = 1024;
  }
  proto::Trace trace = trace_of(all);
  for (proto::Trace::Parameter& parameter : *trace.mutable_parameters()) {
    parameter.set_optimizer_bytes(16 * kMib);
    parameter.set_update_seconds(1e-6);
  }
  trace.set_rows(1);
  trace.set_batch_rows(16);
  trace.set_microbatches(16);
  return trace;
}

Option best_of(const proto::Trace& trace, const std::string& config) {
  return rank_layouts(trace, proto::parse_config("layout=auto," + config), {4}).front();
}

TEST(Layouts, ReplicasWinWhenGradientsAreCheapAndAPipelineWhenTheyAreDear) {
  EXPECT_EQ(best_of(layers(1), "").replicas, 4);
  EXPECT_EQ(best_of(layers(1e-4), "").config.partitions(), 4);
}

TEST(Layouts, TheChoiceIsAsFastAsAnyLayoutThatFits) {
  for (const double seconds : {1e-4, 1e-3}) {
    for (const std::string limit : {"memory_limit=1GiB,", "memory_limit=170MiB,", "memory_limit=80MiB,"}) {
      const double chosen = step_seconds(best_of(layers(seconds), limit).plan.value());
      for (const char* pinned : {"partitions=1", "partitions=2", "partitions=4", "sharded_data_parallel_degree=2",
                                 "sharded_data_parallel_degree=4"}) {
        if (const Option other = best_of(layers(seconds), limit + pinned); other.plan) {
          EXPECT_LE(chosen, 1.01 * step_seconds(*other.plan)) << seconds << " " << limit << pinned;
        }
      }
    }
  }
}

TEST(Layouts, WhatTheConfigSetsIsKept) {
  for (const Option& option :
       rank_layouts(layers(0.02),
                    proto::parse_config("layout=auto,partitions=2,shard_optimizer_state=false,pipeline=simple"), {4})) {
    EXPECT_EQ(option.config.partitions(), 2);
    EXPECT_FALSE(option.config.shard_optimizer_state());
    EXPECT_EQ(option.plan.value().pipeline(), proto::Config::SIMPLE);
  }
  EXPECT_EQ(best_of(layers(0.02), "ddp=false").replicas, 1);
}

TEST(Layouts, OffloadingIsChosenOnlyWhenMemoryIsShort) {
  proto::Trace trace = layers(0.02);
  *trace.mutable_hardware() = proto::find_hardware("h100");
  EXPECT_FALSE(best_of(trace, "device=gpu,memory_limit=1GiB").config.offload_optimizer());
  const Option squeezed = best_of(trace, "device=gpu,memory_limit=50MiB");
  EXPECT_TRUE(squeezed.plan && squeezed.config.offload_optimizer());
  const Cluster small_host{.ranks = 4, .memory_bytes = 8 * kMib};
  EXPECT_FALSE(
      rank_layouts(trace, proto::parse_config("layout=auto,device=gpu,memory_limit=50MiB"), small_host).front().plan);
}

TEST(Layouts, ATraceWithoutTheSizeOrDegreeIsRefused) {
  for (const char* config : {"tensor_parallel_degree=2", "microbatches=2"}) {
    EXPECT_THAT([&] { best_of(layers(0.02), config); }, testing::ThrowsMessage<Error>(HasSubstr("cannot answer")));
    EXPECT_THAT([&] { rank_splits(layers(0.02), proto::parse_config(config), {4}); },
                testing::ThrowsMessage<Error>(HasSubstr("cannot answer")));
  }
}

TEST(Survey, CoversTheSizesThatTheRanksCanGive) {
  EXPECT_THAT(sizes_to_survey({}, 48, std::nullopt), ElementsAre(1, 2, 3, 6, 12, 24, 48));
  EXPECT_THAT(sizes_to_survey(proto::parse_config("microbatches=2"), 48, 6), ElementsAre(4, 8, 12, 24));
  EXPECT_THAT(degrees_to_survey({}, 24), ElementsAre(1, 2, 3, 4, 6, 8));
}

}  // namespace
}  // namespace pipewright
