// A Need says which elements of a value are needed. It is a boolean tensor of the value's rank that broadcasts to the
// value's shape, or undefined if all are. These functions take it from an operator's result back to an input.
#pragma once

#include <optional>

#include "ir/axes.h"
#include "ir/kernel.h"
#include "ir/operators.h"

namespace pipewright {

using Need = at::Tensor;

Need either(const Need& a, const Need& b);
Need both(const Need& a, const Need& b);
Need with_rank(const at::Tensor& mask, size_t rank);

Need need_by_axes(const Need& need, const Axes::Labels& result, const Axes::Labels& input);
Need need_before_reshape(const OperatorView& op, const Need& need);

// These two are for slice, narrow and select, and for index and index_select. They return nothing for the last axis.
std::optional<Need> need_before_cut(const OperatorView& op, const Need& need);
std::optional<Need> need_before_index(const OperatorView& op, std::span<const at::Tensor> indices);

// Returns the keys that attention's queries see, as [batch, 1, keys, 1]. The mask may be undefined.
Need need_of_keys(const Need& queries, const at::Tensor& mask, bool is_causal, int64_t keys);
// Returns what a mask comes to for the queries that are needed. The lengths are those of queries and keys.
MaskForm form_of(const at::Tensor& mask, const Need& queries, std::array<int64_t, 2> lengths);

}  // namespace pipewright
