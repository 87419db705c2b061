// An operator that has no rule for its axes is tried: if a change to one row changes the result for another, it mixes
// them. The answer is kept for all later calls that differ only in the sizes of their tensors.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <span>

#include "tracer/recording.h"

namespace pipewright {

class RowProbe {
 public:
  // The node's first result is taken to have this spread, which is even. An operator that fails on random inputs is
  // taken not to mix rows.
  bool mixes_rows(const Recording& recording, const Node& node, std::span<const Spread> inputs, const Spread& result);

 private:
  absl::flat_hash_map<uint64_t, bool> answers_;
};

}  // namespace pipewright
