// Across replicas and accumulated calls there is no whole batch to record, so each number in a tail is judged: it is
// either this part's own count, which the other parts add to, or a scale of the whole job's.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/loss/tail.h"

namespace pipewright {

struct JudgedNumbers {
  std::vector<Tail::Number> sites;
  std::vector<NumberShare> shares;
  std::optional<double> first_count;
  // This is set if a number changes with the batch, but not as a count does.
  std::optional<Cause> unexplained;
};

// `nodes` are the tail's, in order.
JudgedNumbers judge_numbers(const Recording& recording, const RowAnalysis& analysis,
                            std::span<const Node* const> nodes);

}  // namespace pipewright
