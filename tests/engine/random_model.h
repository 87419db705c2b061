// Random models, batches and layouts, as data that can be printed and made smaller.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "tests/engine/random_loss.h"

namespace pipewright::testing {

// Each statement reads earlier tensors, all [rows, width], and adds one or writes to one. Only the last kind mixes
// rows.
struct Statement {
  int kind;
  // Both count back from the latest tensor, and wrap, so any statement can be left out.
  int first;
  int second;
  int layer;
};

struct RandomCase {
  static RandomCase from_seed(uint64_t seed, int ranks);

  Subject make_subject() const;
  Batch make_batch(int step) const;
  std::string config() const;
  std::string to_string() const;
  // Cases that are one step simpler than this.
  std::vector<RandomCase> simpler() const;
  // Whether a warning may stand in for the whole batch's result.
  bool may_differ(int ranks) const;

  uint64_t seed;
  std::vector<Statement> statements;
  std::vector<LossPiece> loss;
  int calls = 1;          // for each step, with `accumulate`
  uint32_t frozen = 0;    // a bit for each parameter
  std::vector<int> rows;  // of each step
  int partitions;
  int tensor_ranks = 1;
  int shards = 1;
  uint32_t regions = 0;  // a bit for each four statements that are recomputed together
  int microbatches;
  std::vector<std::string> settings;
};

std::string name_of(const Statement& statement);

}  // namespace pipewright::testing
