#include <gmock/gmock.h>

#include "tests/cli/train_fixture.h"

namespace pipewright::cli {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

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

TEST_F(Train, AccumulatedBatchesEqualOneLargeOneAndWarmUpSlowsTheStart) {
  const double large = losses(train({})).last;
  EXPECT_NEAR(losses(train({"-n", "2", "--batch-size=2", "--accumulate=3"})).last, large, 1e-3);
  EXPECT_GT(losses(train({"--warmup-steps=100"})).last, large + 0.1);
}

TEST_F(Train, SavedWeightsStartTheNextRunAtTheHeldOutLoss) {
  // With just one sequence in it, a file gives the same batch for training as for evaluation.
  const std::string one = scratch_.write("one.txt", text_.substr(0, 17));
  const Outcome first =
      train({"-n", "2", "--config=ddp=true", "--eval-data", one, "--eval-every=2", "--output", scratch_.path("a/b")});
  EXPECT_THAT(first.out, AllOf(HasSubstr("after step 2\n"), HasSubstr("after step 4\n"), HasSubstr("after step 5\n")));
  const double held_out = std::stod(first.out.substr(first.out.rfind("held-out loss") + 14));
  EXPECT_NEAR(losses(train({"-n", "2", "--weights", scratch_.path("a/b"), "--data", one})).first, held_out, 2e-4);

  EXPECT_THAT(train({"--weights", scratch_.path("a/b"), "--model=gpt2"}).err, HasSubstr("another model than gpt2"));
  scratch_.write("a/b/config.json", R"({"model_type": "llama"})");
  EXPECT_THAT(train({"--weights", scratch_.path("a/b")}).err, HasSubstr("config.json has model_type \"llama\""));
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
      {{"--weights", scratch_.path("missing")}, "No such file"},
      {{"--eval-data", scratch_.path("large.bin")}, "has id 300"},
      {{"--checkpoint-dir", scratch_.path("text.txt")}, "cannot write into"},
      {{"--output", scratch_.path("text.txt/model.safetensors")}, "cannot write into"},
      {{"--config", "device=gpu"}, "or set device=cpu."},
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
