// One graph cannot say whether the 8 in x.sum() / 8 is a constant or its number of rows. Recordings of a batch and of
// its pieces can, once their nodes have been matched.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <optional>
#include <span>
#include <vector>

#include "tracer/recording.h"

namespace pipewright {

// An Alignment matches the nodes of two recordings of one step function by their lineage: the operators that lead to
// them, through first operands, from the nearest use of a parameter. So a loop over experts that differs between the
// two affects nothing beyond it.
class Alignment {
 public:
  Alignment(const Recording& from, const Recording& to);

  const Recording& to() const { return to_; }
  // These return null or kNoValue if `to` has no counterpart. The value must not be known.
  const Node* find(const Node& node) const;
  ValueId find(ValueId value) const;

 private:
  const Recording& from_;
  const Recording& to_;
  absl::flat_hash_map<const Node*, const Node*> nodes_;
};

// This says how a number in the whole batch's recording follows from those in the pieces'.
enum class Growth : uint8_t { kUnknown, kNone, kAdds, kReciprocalAdds, kOther };
inline bool changes(Growth growth) { return growth > Growth::kNone; }

class Comparison {
 public:
  // The subject, whose nodes and values the methods take, is the whole or one of the pieces.
  Comparison(const Recording& subject, const Recording& whole, std::span<const Recording* const> pieces);

  // A batch that is compared with itself twice over shows what grows with the rows, but not what mixes them.
  bool shows_mixing() const { return &subject_ == &alignments_.front().to(); }

  // Returns the spread that the sizes of an activation show, if they differ along one axis and add up there.
  std::optional<Spread> spread_by_size(ValueId value) const;
  bool has_one_shape(ValueId value) const;
  // Returns the spread that the contents of a known input show, if they show any.
  std::optional<Spread> spread_by_contents(const Node& node, int input) const;
  // Returns false if the contents of a known input are not what its provenance promises. That happens where a number
  // that changes with the batch has gone into it.
  bool bears_out(const Node& node, int input) const;
  // The argument is a number, or a known tensor of one element.
  Growth growth_of(const Node& node, int argument) const;
  // Returns whether the numbers in the backward of a torch::autograd::Function are the same in all recordings.
  bool has_one_backward(const Node& function) const;

 private:
  // Returns the whole's and then the pieces' counterparts, or nothing if any has none.
  std::vector<const Node*> counterparts(const Node& node) const;
  std::vector<at::Tensor> contents_of(const Node& node, int input) const;
  std::vector<at::IntArrayRef> sizes_of(ValueId value) const;
  std::optional<Spread> spread_of(std::span<const at::IntArrayRef> sizes) const;

  const Recording& subject_;
  std::vector<Alignment> alignments_;  // The whole comes first.
};

// Returns the argument if it is a number that a floating-point result depends on, or a known tensor that is the same
// for all rows and has one such number.
std::optional<double> number_at(const Recording& recording, const Node& node, int argument);

}  // namespace pipewright
