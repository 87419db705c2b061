#include <gmock/gmock.h>

#include <cstdio>

#include "tests/cli/running_command.h"

namespace pipewright::cli {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

class Train : public testing::Test {
 protected:
  struct Losses {
    double first = 0;
    double last = 0;
  };

  Train() {
    for (int i = 0; i < 50; ++i) text_ += "A pipeline is as fast as its slowest stage. ";
    scratch_.write("text.txt", text_);
  }

  // Later flags replace earlier ones.
  Outcome train(const std::vector<std::string>& flags, std::vector<std::string> arguments = {}) {
    arguments.insert(arguments.end(), {"train", "--data", scratch_.path("text.txt"), "--steps=5", "--batch-size=6",
                                       "--sequence-length=16"});
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    return pipewright(arguments);
  }

  static Losses losses(const Outcome& outcome) {
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    // From the first summary to the end, so that a second rank's would show.
    const std::string summary = outcome.out.substr(std::min(outcome.out.find("first loss"), outcome.out.size()));
    EXPECT_EQ(lines(summary).size(), 1) << outcome.out;
    Losses losses;
    EXPECT_EQ(std::sscanf(summary.c_str(), "first loss %lf, last loss %lf", &losses.first, &losses.last), 2);
    return losses;
  }

  Scratch scratch_;
  std::string text_;
};

TEST_F(Train, LearnsTextOnTwoRanksAndPrintsPlainLines) {
  const Outcome outcome = train({"-n", "2", "--steps", "40"});
  const auto [first, last] = losses(outcome);
  EXPECT_NEAR(first, 5.55, 0.2);  // ln 256
  EXPECT_LT(last, first * 2 / 3);
  EXPECT_THAT(outcome.out,
              AllOf(HasSubstr("partition"), HasSubstr("step 40/40"), HasSubstr("tokens/s"), Not(HasSubstr("\r"))));
  EXPECT_EQ(outcome.err, "");
}

TEST_F(Train, OnlyTheSeedChangesTheLossNotTheLayoutOrTheFormOfTheData) {
  const std::vector<uint16_t> ids(text_.begin(), text_.end());
  const std::string bin = scratch_.write("ids.bin", bytes_of(ids));
  const std::string array = scratch_.write("ids.npy", npy("<u2", absl::StrCat("(", ids.size(), ",)"), bytes_of(ids)));
  const std::string config = scratch_.write("config.json", R"({"partitions": 2, "ddp": true, "pipeline": "simple"})");

  const double alone = losses(train({})).last;
  EXPECT_NEAR(losses(train({"-n", "2", "--data", bin, "--config", "ddp=True"})).last, alone, 1e-3);
  EXPECT_NEAR(losses(train({"-n", "4", "--data", array, "--config", config})).last, alone, 1e-3);
  EXPECT_NEAR(losses(train({}, {"launch", "-n", "2", PIPEWRIGHT_COMMAND})).last, alone, 1e-3);
  EXPECT_NE(losses(train({"--seed", "1"})).last, alone);
}

TEST_F(Train, AnErrorOnEveryRankIsPrintedOnce) {
  const Outcome outcome = train({"-n", "2", "--config", "assign=no_such_module:1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(lines(outcome.err), ElementsAre(AllOf(HasSubstr("failed first"), HasSubstr("no_such_module"))));
}

TEST_F(Train, BadInputIsRefusedBeforeRanksStart) {
  const std::pair<std::vector<std::string>, const char*> mistakes[] = {
      {{"--data", scratch_.path("missing.txt")}, "No such file"},
      {{"--data", scratch_.write("short.txt", "short")}, "has 5 tokens"},
      {{"--data", scratch_.write("large.bin", bytes_of(std::vector<uint16_t>(100, 300)))}, "has id 300"},
      {{"--model", "gpt3"}, "gpt2-tiny"},
      {{"--config", "missing.json"}, "cannot read the config file missing.json"},
      {{"--config", "microbatchs=2"}, "Did you mean microbatches?"},
      {{"--config", "partitions=2", "-n", "3"}, "does not divide"},
      {{"--sequence-length", "100000"}, "for this model"},
      {{"--steps", "0"}, "--steps must be 1 or more"},
      {{"--learning-rate", "nan"}, "--learning-rate must be above 0"},
  };
  for (const auto& [flags, message] : mistakes) {
    const Outcome outcome = train(flags);
    EXPECT_EQ(outcome.status, 1) << message;
    EXPECT_THAT(lines(outcome.err), ElementsAre(AllOf(HasSubstr(message), Not(HasSubstr("failed first")))));
  }
}

TEST_F(Train, AMalformedRankVariableIsNamed) {
  const std::pair<const char*, const char*> mistakes[] = {
      {"PIPEWRIGHT_RANK=1", "PIPEWRIGHT_RANK must be a number from 0 to 0"},
      {"PIPEWRIGHT_STORE_PORT=http", "PIPEWRIGHT_STORE_PORT must be a number"},
      {"PIPEWRIGHT_SIZE=", "PIPEWRIGHT_SIZE is not set"},
  };
  for (const auto& [variable, message] : mistakes) {
    EXPECT_THAT(train({}, {"launch", "-n", "1", "env", variable, PIPEWRIGHT_COMMAND}).err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace pipewright::cli
