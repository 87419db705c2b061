// One update's batch comes in parts: one for each replica in each accumulated call. A Part holds the few numbers that
// the other parts need in order to see the whole batch's loss.
#pragma once

#include <span>
#include <vector>

#include "ir/rows.h"
#include "proto/step.pb.h"

namespace pipewright {

// A Portion is what a microbatch or a part gives to a reduction. Where only the gradient of a sum is wanted, the value
// may be undefined.
struct Portion {
  at::Tensor value;
  double weight = 1;  // A mean is over this many terms.
};

// Returns the value for all the shares together, on the device and with the dtype of `like`. Rows are joined, and a
// value that is the same for all rows is averaged, which spreads its gradient. A mean over no terms is zero.
at::Tensor combine(const Spread& spread, std::span<const Portion> shares, const at::TensorOptions& like);

// A NumberShare is a part's value of a number in the tail.
struct NumberShare {
  using Role = proto::LossPart::Number::Role;
  double value;
  Role role;
  bool is_fixed;
};

// Returns what the number would be in the whole batch.
double combine(const NumberShare& own, std::span<const NumberShare> all);

struct Part {
  // Parts can be put together if they have one form. A loss without a tail has the form 0.
  uint64_t form = 0;
  int64_t rows = 0;
  double items = 0;  // See StepResult::weight.
  // These follow the lists of the Tail. Without one, there is a total for each pool, which has only a weight.
  std::vector<NumberShare> numbers;
  std::vector<Portion> known_totals;
  std::vector<Portion> totals;
  bool is_apart = false;  // Under loss_scope=replica, each part has a loss of its own.

  // Returns whether the two parts, which are in one ledger, go into one loss.
  bool joins(const Part& other) const { return is_apart ? this == &other : form == other.form; }
  // Losses that are not joined are averaged with these weights.
  int64_t weight() const { return is_apart ? 1 : rows; }

  static Part from_message(const proto::LossPart& message);
  proto::LossPart to_message() const;
};

// A Ledger lists the parts that one loss is taken over.
using Ledger = std::vector<const Part*>;

// Returns what the loss that the part goes into counts for, among all the ledger's losses.
double weight_of_loss(const Part& part, const Ledger& ledger);

}  // namespace pipewright
