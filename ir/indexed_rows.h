// These functions follow rows through the operators that take index tensors.
//
// An index that comes from the rows themselves selects or routes them, and each element still depends on one row. An
// index that does not, such as a random permutation, mixes them unless it lists every row in order.
#pragma once

#include "ir/rows.h"

namespace pipewright {

// These are for Movement::kIndex and Movement::kPut.
Spread follow_index(const RowQuery& query);
Spread follow_put(const RowQuery& query);
// This is for Movement::kGather and Movement::kScatter.
Spread follow_elementwise_index(const RowQuery& query, bool writes);

}  // namespace pipewright
