#include <absl/flags/flag.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "checkpoint/weight_files.h"
#include "cli/command.h"
#include "cli/flags.h"
#include "cli/gpt2_folder.h"
#include "cli/launch.h"
#include "cli/python.h"
#include "cli/training.h"
#include "engine/device/rank_device.h"
#include "launcher/environment.h"
#include "pipewright/error.h"
#include "pipewright/world.h"
#include "proto/config.h"

ABSL_FLAG(std::string, data, "", "file to train on: text, or token ids in .npy or .bin");
ABSL_FLAG(std::string, dtype, "", "type of the ids in files that do not say, such as int32 (default: uint16 in .bin)");
ABSL_FLAG(std::string, weights, "", "safetensors file or Hugging Face folder of a GPT-2 to start from");
ABSL_FLAG(int, steps, 300, "number of optimizer steps");
ABSL_FLAG(std::optional<int>, warmup_steps, std::nullopt,
          "number of steps in which the rate rises (default: a twentieth)");
ABSL_FLAG(int, accumulate, 1, "number of batches in a step");
ABSL_FLAG(std::optional<double>, learning_rate, std::nullopt,
          "peak learning rate (default: 0.3 / width; 5e-5 with --weights)");
ABSL_FLAG(uint64_t, seed, 0, "number that seeds the weights, the batches and dropout");
ABSL_FLAG(std::string, eval_data, "", "file of held-out data to report the loss on");
ABSL_FLAG(int, eval_every, 100, "number of steps between evaluations");
ABSL_FLAG(std::string, checkpoint_dir, "", "folder to save checkpoints in, and to resume from");
ABSL_FLAG(int, checkpoint_every, 100, "number of steps between checkpoints");
ABSL_FLAG(bool, checkpoint_in_background, false, "switch that trains on while a copy of the state is written");

namespace pipewright::cli {
namespace {

models::Gpt2Options find_model(const std::string& name, const std::string& weights) {
  if (const auto own = read_gpt2_config(weights)) {
    if (name.empty() || models::gpt2_preset(name) == own) return *own;
    throw Error(
        absl::StrCat("the config.json of ", weights, " describes another model than ", name, ". Leave --model out."));
  }
  if (name.empty() && !weights.empty()) {
    open_weights(weights);
    throw Error(absl::StrCat(weights, " comes without a config.json. Name its model with --model."));
  }
  if (const auto options = models::gpt2_preset(name.empty() ? "gpt2-tiny" : name)) return *options;
  throw Error(absl::StrCat("there is no model ", name, ". Choose one of ",
                           absl::StrJoin(models::gpt2_preset_names(), ", "),
                           ", or give a folder or a hub name such as openai-community/gpt2."));
}

// Four microbatches a partition keep a pipeline busy for over 80% of a step.
Config choose_config(int ranks, int64_t batch_size) {
  if (std::error_code error; std::filesystem::is_fifo(absl::GetFlag(FLAGS_config), error)) {
    throw Error("--config is a pipe, which only one rank could read. Give a file, or the settings themselves.");
  }
  proto::Config config = read_config();
  choose_devices(config);
  const proto::Config resolved = proto::resolve(config, ranks);
  const int partitions = resolved.partitions();
  if (!config.has_microbatches() && partitions > 1 && config.layout() != proto::Config::Layout::AUTO) {
    const int64_t rows = batch_size / proto::replicas_of(resolved, ranks);
    config.set_microbatches(static_cast<int>(std::clamp<int64_t>(rows, 1, int64_t{4} * partitions)));
  }
  if (!config.has_stop_on_signal()) config.set_stop_on_signal(!absl::GetFlag(FLAGS_checkpoint_dir).empty());
  return Config(config);
}

Training training_from_flags(int ranks) {
  constexpr int64_t kMostSteps = 1'000'000'000;
  constexpr int64_t kLargestBatch = 1 << 20;
  const std::string weights = absl::GetFlag(FLAGS_weights);
  const models::Gpt2Options model = find_model(absl::GetFlag(FLAGS_model), weights);
  const int64_t steps = within("--steps", absl::GetFlag(FLAGS_steps), kMostSteps);
  const int64_t warmup_steps = absl::GetFlag(FLAGS_warmup_steps).value_or(steps / 20);
  if (warmup_steps < 0) throw Error(absl::StrCat("--warmup-steps must be 0 or more, not ", warmup_steps, "."));
  const int64_t batch_size = within("--batch-size", absl::GetFlag(FLAGS_batch_size).value_or(16), kLargestBatch);
  const int64_t length = within("--sequence-length", absl::GetFlag(FLAGS_sequence_length).value_or(128),
                                model.positions, " for this model");
  const double rate =
      absl::GetFlag(FLAGS_learning_rate).value_or(weights.empty() ? 0.3 / static_cast<double>(model.width) : 5e-5);
  if (!(rate > 0 && std::isfinite(rate))) throw Error(absl::StrCat("--learning-rate must be above 0, not ", rate, "."));
  const std::string data = absl::GetFlag(FLAGS_data);
  if (data.empty())
    throw Error("train needs a file of text or token ids, as in `pipewright train -n 2 --data book.txt`.");
  const std::string held_out = absl::GetFlag(FLAGS_eval_data);
  const auto open = [&](const std::string& path) {
    TokenFile file(path, model.vocabulary, length, absl::GetFlag(FLAGS_dtype));
    if (file.is_text() && !weights.empty() && model.vocabulary > 256 && !has_learnt_bytes(weights)) {
      file.refuse(
          "text is read as bytes, and those are not the tokens that the --weights have learnt. Tokenize it first, in "
          "Python: numpy.save(\"ids.npy\", transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids). "
          "If `pipewright train` made these weights from text, add --dtype uint8 instead.");
    }
    return file;
  };
  return {
      .model = model,
      .weights = weights,
      .config = choose_config(ranks, batch_size),
      .steps = steps,
      .warmup_steps = warmup_steps,
      .batches_in_step = within("--accumulate", absl::GetFlag(FLAGS_accumulate), kLargestBatch),
      .batch_size = batch_size,
      .sequence_length = length,
      .learning_rate = rate,
      .seed = absl::GetFlag(FLAGS_seed),
      .data = open(data),
      .held_out = held_out.empty() ? std::nullopt : std::optional(open(held_out)),
      .eval_every = within("--eval-every", absl::GetFlag(FLAGS_eval_every), kMostSteps),
      .checkpoint_dir = absl::GetFlag(FLAGS_checkpoint_dir),
      .checkpoint_every = within("--checkpoint-every", absl::GetFlag(FLAGS_checkpoint_every), kMostSteps),
      .checkpoint_in_background = absl::GetFlag(FLAGS_checkpoint_in_background),
      .output = absl::GetFlag(FLAGS_output),
  };
}

// Creates the output folders at the start, so that a bad path does not fail after hours of training.
void make_folders(const Training& training) {
  const std::filesystem::path& output = training.output;
  for (const auto& folder :
       {training.checkpoint_dir, output.extension() == ".safetensors" ? output.parent_path() : output}) {
    std::error_code error;
    if (folder.empty()) continue;
    std::filesystem::create_directories(folder, error);
    if (!error && access(folder.c_str(), W_OK) != 0) error.assign(errno, std::generic_category());
    if (error)
      throw Error(absl::StrCat("cannot write into ", folder.string(), ": ", error.message(), ". Name another folder."));
  }
}

// Checks all that can be checked without the model, then starts this same command on every rank.
int start_ranks(const Arguments& arguments) {
  const int ranks = static_cast<int>(within("-n", absl::GetFlag(FLAGS_n).value_or(1), kMostRanks));
  Training training = training_from_flags(ranks);
  training.data.check_ids();
  if (training.held_out) training.held_out->check_ids();
  if (!training.weights.empty()) open_weights(training.weights);
  make_folders(training);
  std::vector<std::string> command = arguments.all;
  command.insert(command.begin(), std::filesystem::read_symlink("/proc/self/exe").string());
  return run_job({.ranks = ranks, .command = command});
}

int run_rank() {
  const World world = World::join();
  if (const int asked = absl::GetFlag(FLAGS_n).value_or(world.size()); asked != world.size()) {
    throw Error(
        absl::StrCat("-n is ", asked, ", but a launcher has already started ", world.size(), " ranks. Leave -n out."));
  }
  Training training = training_from_flags(world.size());
  make_folders(training);
  train(std::move(training));
  return 0;
}

int run_train(const Arguments& arguments) {
  if (!arguments.operands.empty()) {
    throw Error(
        absl::StrCat("train takes only flags, but was given ", arguments.operands[0], ". Name the data with --data."));
  }
  const std::optional<RankEnvironment> rank = read_rank_environment();
  if (!rank && !absl::GetFlag(FLAGS_n)) mention_inherited_tasks();
  // One task of a cluster's launcher may start ranks of its own.
  return rank && (rank->size > 1 || rank->launcher == Launcher::kPipewright) ? run_rank() : start_ranks(arguments);
}

// A model that is not one of our own is trained by the Python package, which has flags of its own.
void divert_to_python(std::span<const std::string> words) {
  std::string model;
  for (size_t i = 0; i < words.size(); ++i) {
    if (words[i].starts_with("--model=")) model = words[i].substr(words[i].find('=') + 1);
    if (words[i] == "--model" && i + 1 < words.size()) model = words[i + 1];
  }
  if (std::error_code error; models::gpt2_preset(model) ||
                             (model.find('/') == std::string::npos && !std::filesystem::is_directory(model, error)))
    return;
  become_python(python_command("_fine_tune.command", words));
}

}  // namespace

Command train_command() {
  return {
      .name = "train",
      .summary = "Train a language model on a file of text",
      .usage = "[-n N] --data FILE [FLAGS]",
      .details = absl::StrCat(
          "Starts N ranks (one by default), prints where the model was cut, and trains it with AdamW. Text is read as\n"
          "bytes. Unless the config says otherwise, the ranks form one pipeline. A batch has 16 sequences of 128\n"
          "tokens by default, and the model is that of --weights, or gpt2-tiny.\n\n"
          "If --model is a folder or a hub name, this fine-tunes that transformers model instead, through its own\n"
          "tokenizer. `pipewright train --model OWNER/NAME --help` lists the flags for that.\n\nModels: ",
          absl::StrJoin(models::gpt2_preset_names(), ", ")),
      .flags = {{FLAGS_n, "N"},
                {FLAGS_data, "FILE"},
                {FLAGS_dtype, "TYPE"},
                {FLAGS_model, "NAME"},
                {FLAGS_weights, "DIR"},
                {FLAGS_output, "DIR"},
                {FLAGS_config, "CONFIG"},
                {FLAGS_steps, "N"},
                {FLAGS_warmup_steps, "N"},
                {FLAGS_batch_size, "N"},
                {FLAGS_accumulate, "N"},
                {FLAGS_sequence_length, "N"},
                {FLAGS_learning_rate, "RATE"},
                {FLAGS_seed, "N"},
                {FLAGS_eval_data, "FILE"},
                {FLAGS_eval_every, "N"},
                {FLAGS_checkpoint_dir, "DIR"},
                {FLAGS_checkpoint_every, "N"},
                {FLAGS_checkpoint_in_background}},
      .run = run_train,
      .divert = divert_to_python,
  };
}

}  // namespace pipewright::cli
