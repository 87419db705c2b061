// A Launch is a row program with its memory. It is all that a back end sees.
#pragma once

#include <absl/container/inlined_vector.h>

#include "kernels/rows/program.h"

namespace pipewright::kernels::rows {

inline constexpr int kMostAxes = 4;
using Axes = std::array<int64_t, kMostAxes>;

// The elements of a row are adjacent. `data` is null for an input that the program does not read.
struct Array {
  void* data = nullptr;
  Axes strides{};
};

struct Launch {
  const Program& program;
  // The rows are numbered along these axes, with the last one fastest. There is at least one row.
  Axes sizes;
  absl::InlinedVector<Array, 8> inputs;
  absl::InlinedVector<Array, 4> outputs;
  std::span<const uint64_t> seeds;
  // The rows are dealt into this many parts, in any fixed way. An output that sums its rows is [parts, width], and gets
  // the sum of each part. So no two threads add to one number, and results repeat bit for bit.
  int64_t parts;
  // If this is not null, it has a flag for each row. Where that is false, nothing is read, and outputs get the filler.
  const bool* is_live = nullptr;
  float filler = 0;

  int64_t rows() const { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }
};

}  // namespace pipewright::kernels::rows
