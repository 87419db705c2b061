// Gradients are dense here, but an optimizer for sparse ones updates just the rows that were looked up, even those
// whose gradient is zero. So the engine keeps track of the rows of each sparse embedding.
#pragma once

#include <absl/container/btree_set.h>

#include <map>

#include "tensors/model_tensors.h"
#include "tracer/recording.h"

namespace pipewright {

// The key is a parameter.
using SparseRows = std::map<int, absl::btree_set<int64_t>>;

// Adds the rows that the recording looks up with sparse=true.
void add_sparse_rows(const Recording& recording, SparseRows& rows);

// Returns a sparse tensor with these rows of the gradient, and any others that are not zero.
at::Tensor to_sparse_rows(const at::Tensor& gradient, const absl::btree_set<int64_t>& rows);

}  // namespace pipewright
