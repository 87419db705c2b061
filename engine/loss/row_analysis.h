// The analysis follows a batch's rows from its tensors to its loss. Nodes that keep the rows apart, and those that
// reduce them, are the *body*: a microbatch computes its own share of their values. Every node after those is in the
// *tail*, and gives the whole batch's value only from the whole batch's inputs.
#pragma once

#include <absl/container/flat_hash_set.h>

#include <string_view>
#include <vector>

#include "engine/loss/comparison.h"
#include "engine/loss/row_probe.h"

namespace pipewright {

// A Cause is the operator that first made a value depend on more than one row.
struct Cause {
  std::string_view op;
  int anchor = -1;
  // The operator does not mix rows itself, but takes a value that was not cut with them.
  bool takes_uncut_value = false;
};

struct RowAnalysis {
  // This says on which reductions over rows a value depends.
  enum class Totals : uint8_t { kNone, kKnown, kActivations };
  struct Facts {
    Spread spread;
    Totals totals = Totals::kNone;
    Cause cause;
    bool has_late_number = false;  // A number has gone into the rows since they left the last layer.
  };
  // This is an argument that is a number; see number_at.
  struct Number {
    const Node* node;
    int argument;
    double value;
    Growth growth;
  };
  // The backward of a function in the body gives one of its inputs, which has no rows, a known gradient.
  struct Injection {
    const Node* function;
    int input;  // This counts the differentiable inputs.
  };

  // This is a mean that has as many terms for each row.
  struct Mean {
    Cause place;
    int64_t terms;
  };

  std::vector<Facts> values;
  // These are the derivations and then the nodes that the loss depends on.
  std::vector<const Node*> nodes;
  absl::flat_hash_set<const Node*> tail;
  std::vector<Number> numbers;  // These are the tail's.
  std::vector<Injection> injections;
  std::vector<Mean> means;
  // This is set if the recording alone cannot say what the step function gives for a batch of another size.
  bool is_doubtful = false;
  bool gradients_scale = true;  // See InputGradient::scales.
  // This is equal for recordings that have the same tail, on the same reductions.
  Digest outline;
  // This covers the numbers in all of the nodes, whatever their order and however often they occur.
  uint64_t numbers_digest = 0;
};

// Returns whether the value is a matrix that comes from parameters alone. An operator that takes one, and rows, is a
// layer.
bool is_weight_matrix(const Recording& recording, const RowAnalysis& analysis, ValueId value);

// The recording has a loss. The comparison, if there is one, has it as its subject.
RowAnalysis analyze_rows(const Recording& recording, const Comparison* comparison, RowProbe& probe);

}  // namespace pipewright
