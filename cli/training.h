// The training loop behind `pipewright train`.
#pragma once

#include <cstdint>

#include "cli/token_file.h"
#include "models/gpt2.h"
#include "pipewright/config.h"

namespace pipewright::cli {

struct Training {
  models::Gpt2Options model;
  Config config;
  int64_t steps;
  int64_t batch_size;  // Over all replicas.
  int64_t sequence_length;
  double learning_rate;  // At its peak.
  uint64_t seed;
};

// One rank's part. Rank 0 prints the plan and the progress.
void train(const Training& training, TokenFile& data);

}  // namespace pipewright::cli
