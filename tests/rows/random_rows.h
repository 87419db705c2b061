// Random runs of operators that row programs take, among near misses that they must leave alone.
#pragma once

#include <set>
#include <string>

#include "tests/rows/subject.h"

namespace pipewright::testing {

class RandomRows {
 public:
  explicit RandomRows(uint64_t seed);

  // Runs the fused graph, and returns how it differs from plain LibTorch. The text is empty if it does not.
  std::string mismatch();
  // Rounding decides too much of some results, as where two large numbers cancel.
  bool is_well_conditioned() const;
  // Adds the text of each GPU kernel that a run needs.
  void add_kernels(std::set<std::string>& texts);

 private:
  enum class Mode : uint8_t { kRecorded, kPlain, kDouble };
  at::Tensor loss(const TensorList& parameters, Mode mode) const;

  uint64_t seed_;
  bool has_16_bits_;
  TensorList values_;
  TensorList plain_;
  TensorList exact_;
  std::optional<Fused> fused_;
};

// PIPEWRIGHT_CASES overrides the usual number.
int count_of_cases(int usual);

}  // namespace pipewright::testing
