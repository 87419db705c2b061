#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "tests/cli/running_command.h"

namespace pipewright::cli {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

Outcome simulate(std::vector<std::string> flags) {
  flags.insert(flags.begin(), {"simulate", "--partitions", "4", "--microbatches", "8"});
  return pipewright(flags);
}

json figures(std::vector<std::string> flags) {
  flags.insert(flags.begin(), "--json");
  const Outcome outcome = simulate(flags);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return json::parse(outcome.out);
}

TEST(Simulate, OneForwardOneBackwardMatchesItsFormula) {
  const json result = figures({"--pipeline=interleaved", "--forward=2"});
  EXPECT_EQ(result["step_time"], (8 + 3) * 4);
  EXPECT_NEAR(result["bubble_rate"].get<double>(), 3.0 / 11, 1e-9);
  EXPECT_EQ(result["peak_microbatches"], 4);
  EXPECT_EQ(figures({"--pipeline=simple"})["peak_microbatches"], 8);
}

TEST(Simulate, VirtualStagesShareARanksTimeAndHaveNoLatencyWithinIt) {
  EXPECT_EQ(figures({"--partitions=1", "--virtual-stages=4", "--latency=100"})["step_time"], 8 * 3);
  EXPECT_EQ(figures({"--microbatches=1", "--pipeline=simple", "--latency=100"})["step_time"], 4 * 3 + 6 * 100);
}

TEST(Simulate, AutoIsNoSlowerThanAnyOrder) {
  const json best = figures({});
  for (const char* order : {"interleaved", "zero_bubble"}) {
    EXPECT_LE(best["step_time"], figures({"--pipeline", order})["step_time"]) << order;
  }
  EXPECT_EQ(figures({"--virtual-stages=1"})["virtual_stages"], 1);
  EXPECT_LE(figures({"--active-microbatches=2"})["peak_microbatches"], 2);
}

TEST(Simulate, DrawsInTheTerminalAndInAFile) {
  const Scratch scratch;
  EXPECT_THAT(simulate({"--pipeline=interleaved", "--svg", scratch.path("a.svg")}).out,
              AllOf(HasSubstr("bubble rate        0.2727"), HasSubstr("rank 0  F0 F1 F2 F3 ")));
  EXPECT_THAT(scratch.read("a.svg"), HasSubstr("backward of microbatch 7 on stage 0: 31 to 33"));
}

TEST(Simulate, NamesTheFlagThatIsOutOfRange) {
  for (const std::string flag : {"--partitions=0", "--microbatches=2000000000", "--virtual-stages=0",
                                 "--active-microbatches=-1", "--forward=nan", "--backward-input=-1",
                                 "--backward-weight=inf", "--latency=-1", "--deferred-share=1.5", "--json=maybe"}) {
    const Outcome outcome = simulate({flag});
    EXPECT_EQ(outcome.status, 1) << flag;
    EXPECT_THAT(outcome.err, HasSubstr(flag.substr(0, flag.find('='))));
  }
  EXPECT_THAT(simulate({"--pipeline=gpipe"}).err, HasSubstr("Choose one of auto, simple"));
  EXPECT_THAT(pipewright({"simulate"}).err, HasSubstr("needs --partitions"));
}

}  // namespace
}  // namespace pipewright::cli
