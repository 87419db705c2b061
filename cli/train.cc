#include <absl/flags/flag.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "cli/command.h"
#include "cli/flags.h"
#include "cli/launch.h"
#include "cli/training.h"
#include "engine/launch/environment.h"
#include "engine/launch/job_store.h"
#include "pipewright/error.h"
#include "proto/config.h"

ABSL_FLAG(std::string, data, "", "file to train on: text, or token ids as .npy or as uint16 in .bin");
ABSL_FLAG(std::string, model, "gpt2-tiny", "name of the model");
ABSL_FLAG(int, steps, 300, "number of optimizer steps");
ABSL_FLAG(int, batch_size, 16, "number of sequences in a step, over all replicas");
ABSL_FLAG(int, sequence_length, 128, "number of tokens in a sequence");
ABSL_FLAG(std::optional<double>, learning_rate, std::nullopt, "peak learning rate (default: 0.3 / the model's width)");
ABSL_FLAG(uint64_t, seed, 0, "number that seeds the weights, the batches and dropout");

namespace pipewright::cli {
namespace {

models::Gpt2Options find_model(const std::string& name) {
  if (const auto options = models::gpt2_preset(name)) return *options;
  throw Error(absl::StrCat("there is no model ", name, ". Choose one of ",
                           absl::StrJoin(models::gpt2_preset_names(), ", "), "."));
}

// Four microbatches a partition keep a pipeline busy for over 80% of a step.
Config choose_config(int ranks, int64_t batch_size) {
  if (std::error_code error; std::filesystem::is_fifo(absl::GetFlag(FLAGS_config), error)) {
    throw Error("--config is a pipe, which only one rank could read. Give a file, or the settings themselves.");
  }
  proto::Config config = read_config();
  const int partitions = proto::resolve(config, ranks).partitions();
  if (!config.has_microbatches() && partitions > 1) {
    const int64_t rows = batch_size / (ranks / partitions);
    config.set_microbatches(static_cast<int>(std::clamp<int64_t>(rows, 1, int64_t{4} * partitions)));
  }
  return Config(config);
}

Training training_from_flags(int ranks) {
  constexpr int64_t kMostSteps = 1'000'000'000;
  constexpr int64_t kLargestBatch = 1 << 20;
  const models::Gpt2Options model = find_model(absl::GetFlag(FLAGS_model));
  const int64_t batch_size = within("--batch-size", absl::GetFlag(FLAGS_batch_size), kLargestBatch);
  const double rate = absl::GetFlag(FLAGS_learning_rate).value_or(0.3 / static_cast<double>(model.width));
  if (!(rate > 0 && std::isfinite(rate))) throw Error(absl::StrCat("--learning-rate must be above 0, not ", rate, "."));
  return {
      .model = model,
      .config = choose_config(ranks, batch_size),
      .steps = within("--steps", absl::GetFlag(FLAGS_steps), kMostSteps),
      .batch_size = batch_size,
      .sequence_length =
          within("--sequence-length", absl::GetFlag(FLAGS_sequence_length), model.positions, " for this model"),
      .learning_rate = rate,
      .seed = absl::GetFlag(FLAGS_seed),
  };
}

TokenFile open_data(const Training& training) {
  const std::string file = absl::GetFlag(FLAGS_data);
  if (file.empty())
    throw Error("train needs a file of text or token ids, as in `pipewright train -n 2 --data book.txt`.");
  return TokenFile(file, training.model.vocabulary, training.sequence_length);
}

// Checks all that can be checked without the model, then starts this same command on every rank.
int start_ranks(const Arguments& arguments) {
  const int ranks = static_cast<int>(within("-n", absl::GetFlag(FLAGS_n).value_or(1), kMostRanks));
  const Training training = training_from_flags(ranks);
  open_data(training).check_ids();
  std::vector<std::string> command = arguments.all;
  command.insert(command.begin(), std::filesystem::read_symlink("/proc/self/exe").string());
  return run_job({.ranks = ranks, .command = command});
}

// Leaves errors to the launcher, which prints one however many ranks meet it.
int run_rank(const RankEnvironment& rank) {
  try {
    if (const int asked = absl::GetFlag(FLAGS_n).value_or(rank.size); asked != rank.size) {
      throw Error(
          absl::StrCat("-n is ", asked, ", but a launcher has already started ", rank.size, " ranks. Leave -n out."));
    }
    const Training training = training_from_flags(rank.size);
    TokenFile data = open_data(training);
    train(training, data);
    return 0;
  } catch (const std::exception& error) {
    const auto* from_libtorch = dynamic_cast<const c10::Error*>(&error);
    if (!report_failure(rank, from_libtorch ? from_libtorch->what_without_backtrace() : error.what())) throw;
    return 1;
  }
}

int run_train(const Arguments& arguments) {
  if (!arguments.operands.empty()) {
    throw Error(
        absl::StrCat("train takes only flags, but was given ", arguments.operands[0], ". Name the data with --data."));
  }
  const std::optional<RankEnvironment> rank = read_rank_environment();
  return rank ? run_rank(*rank) : start_ranks(arguments);
}

}  // namespace

Command train_command() {
  return {
      .name = "train",
      .summary = "Train a GPT-2 on a file of text or token ids",
      .usage = "[-n N] --data FILE [FLAGS]",
      .details = absl::StrCat(
          "Starts N ranks (one by default), prints where the model was cut, and trains it with AdamW. Text is read as\n"
          "bytes. Unless the config says otherwise, the ranks form one pipeline.\n\nModels: ",
          absl::StrJoin(models::gpt2_preset_names(), ", ")),
      .flags = {{FLAGS_n, "N"},
                {FLAGS_data, "FILE"},
                {FLAGS_model, "NAME"},
                {FLAGS_config, "CONFIG"},
                {FLAGS_steps, "N"},
                {FLAGS_batch_size, "N"},
                {FLAGS_sequence_length, "N"},
                {FLAGS_learning_rate, "RATE"},
                {FLAGS_seed, "N"}},
      .run = run_train,
  };
}

}  // namespace pipewright::cli
