// This file declares the training loop behind `pipewright train`.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

#include "cli/token_file.h"
#include "models/gpt2.h"
#include "pipewright/config.h"

namespace pipewright::cli {

// Training holds the settings and data of a run. An empty path means that none was given.
struct Training {
  models::Gpt2Options model;
  std::filesystem::path weights;
  Config config;
  int64_t steps;
  int64_t warmup_steps;
  int64_t batches_in_step;
  int64_t batch_size;  // The size counts the sequences of all replicas.
  int64_t sequence_length;
  double learning_rate;  // This is the peak rate.
  uint64_t seed;
  TokenFile data;
  std::optional<TokenFile> held_out;
  int64_t eval_every;
  std::filesystem::path checkpoint_dir;
  int64_t checkpoint_every;
  bool checkpoint_in_background;
  std::filesystem::path output;
};

// Runs this rank's part of the training. Rank 0 prints the plan and the progress.
void train(Training training);

}  // namespace pipewright::cli
