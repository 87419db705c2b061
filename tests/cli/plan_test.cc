#include <absl/strings/str_format.h>
#include <gmock/gmock.h>

#include <map>
#include <nlohmann/json.hpp>

#include "tests/cli/running_command.h"

namespace pipewright::cli {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

class Plan : public testing::Test {
 protected:
  // Four equal layers of 1 MiB, recorded in a step of 12 microbatches.
  Plan() {
    std::string trace = "format: 1 microbatches: 12\n";
    for (int i = 0; i < 4; ++i) {
      absl::StrAppendFormat(&trace, R"(
        parameters { names: "layer%1$d.weight" bytes: 1048576 trainable: true }
        values { bytes: 1024 has_gradient: true }
        operators { module: "layer%1$d" inputs: [%2$s] outputs: %1$d uses { parameter: %1$d } kept_bytes: 1024
                    forward_seconds: 0.01 backward_input_seconds: 0.01 backward_weight_seconds: 0.01 })",
                            i, i > 0 ? absl::StrCat(i - 1) : "");
    }
    scratch_.write("trace.txtpb", trace);
  }

  Outcome plan(std::vector<std::string> flags) {
    flags.insert(flags.begin(), {"plan", scratch_.path("trace.txtpb")});
    return pipewright(flags);
  }

  json planned(std::vector<std::string> flags) {
    flags.insert(flags.begin(), "--json");
    const Outcome outcome = plan(flags);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    return json::parse(outcome.out);
  }

  static std::map<int, int> microbatches_by_partitions(const json& result) {
    std::map<int, int> counts;
    for (const json& split : result["splits"]) counts[split["partitions"]] = split["microbatches"];
    return counts;
  }

  Scratch scratch_;
};

TEST_F(Plan, RanksEverySplitForTheTracesMicrobatches) {
  const json result = planned({"-n", "8"});
  EXPECT_THAT(microbatches_by_partitions(result), ElementsAre(Pair(1, 2), Pair(2, 3), Pair(4, 6), Pair(8, 12)));
  const json& splits = result["splits"];
  EXPECT_LE(splits[0]["step_seconds"], splits[1]["step_seconds"]);
  EXPECT_LE(splits[1]["step_seconds"], splits[2]["step_seconds"]);
  EXPECT_TRUE(splits[3].contains("impossible"));
  EXPECT_EQ(result["plan"]["partitions"], splits[0]["partitions"]);
}

TEST_F(Plan, FollowsTheConfigsOwnSplit) {
  const json result = planned({"--config", "partitions=2,ddp=true,microbatches=4", "-n", "4"});
  EXPECT_THAT(microbatches_by_partitions(result), ElementsAre(Pair(1, 2), Pair(2, 4), Pair(4, 8)));
  EXPECT_EQ(result["plan"]["partitions"], 2);
  EXPECT_EQ(planned({"--config", "partitions=2"})["plan"]["replicas"], 1);
}

TEST_F(Plan, AMemoryLimitRulesOutSmallPipelines) {
  EXPECT_EQ(planned({"--config", "memory_limit=3.9MiB", "-n", "4"})["chosen"]["partitions"], 4);
  const Outcome outcome = plan({"--config", "memory_limit=1KiB", "-n", "4"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.out, HasSubstr("impossible: "));
  EXPECT_THAT(outcome.err, HasSubstr("no plan for partitions=4"));
}

TEST_F(Plan, WritesThePlanAndTheReport) {
  const Outcome outcome =
      plan({"--config=partitions=2", "--html", scratch_.path("a.html"), "--output", scratch_.path("a.txtpb")});
  EXPECT_THAT(outcome.out, AllOf(HasSubstr("* partitions=2,microbatches=12"), HasSubstr("layer0")));
  EXPECT_THAT(scratch_.read("a.html"), HasSubstr("<code>layer3</code>"));
  EXPECT_THAT(scratch_.read("a.txtpb"), HasSubstr("partitions: 2"));
}

TEST_F(Plan, AnOldTraceSaysWhatItCannotTakeIntoAccount) {
  const Outcome outcome = plan({"-n", "2", "--config", "bf16=true"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.err, HasSubstr("takes no account of bf16=true"));
  EXPECT_THAT(plan({"-n", "2", "--hardware", "h100"}).err, HasSubstr("cannot answer for other hardware"));
  EXPECT_THAT(plan({"-n", "2", "--batch-size", "4"}).err, HasSubstr("cannot answer for another"));
}

TEST_F(Plan, SaysWhatIsMissing) {
  EXPECT_THAT(pipewright({"plan", "-n", "2"}).err, HasSubstr("needs one trace"));
  EXPECT_THAT(pipewright({"plan", "-n", "2", scratch_.path("absent")}).err, HasSubstr("cannot read the trace"));
  EXPECT_THAT(plan({}).err, HasSubstr("Give -n"));
  EXPECT_THAT(plan({"-n", "0"}).err, HasSubstr("-n must be 1 or more"));
  EXPECT_THAT(plan({"-n", "4", "--config", "partitions=3"}).err, HasSubstr("does not divide"));
}

}  // namespace
}  // namespace pipewright::cli
