// These kernels move a value between tensor-parallel ranks. The backward of each is its transpose.
#pragma once

#include "ir/kernel.h"

namespace pipewright {

enum class Move : uint8_t {
  kKeep,
  kGather,         // It joins the ranks' parts.
  kReduceScatter,  // It sums over the ranks, and leaves each its part.
  kAllReduce,
  kCut,   // It takes this rank's part.
  kPad,   // It puts this rank's part among zeros.
  kOnce,  // It gives zeros on all ranks but the first.
};

struct Exchange {
  std::string_view name;
  Move forward;
  Move backward;
};

inline constexpr Exchange kAllGather{"split::all_gather", Move::kGather, Move::kReduceScatter};
inline constexpr Exchange kReduceScatter{"split::reduce_scatter", Move::kReduceScatter, Move::kGather};
inline constexpr Exchange kAllReduce{"split::all_reduce", Move::kAllReduce, Move::kAllReduce};
inline constexpr Exchange kCut{"split::cut", Move::kCut, Move::kPad};
inline constexpr Exchange kAddOnce{"split::once", Move::kOnce, Move::kOnce};
// Between these two, every rank has the whole gradient, for a backward that need not be linear in it.
inline constexpr Exchange kSumGradient{"split::sum_gradient", Move::kKeep, Move::kAllReduce};
inline constexpr Exchange kGradientOnce{"split::gradient_once", Move::kKeep, Move::kOnce};

// `whole` is the type of the value as it was recorded. Only the moves that involve parts read `split`.
Kernel exchange_kernel(const Exchange& exchange, const Split& split, const TensorType& whole);

}  // namespace pipewright
