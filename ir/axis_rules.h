// These are the rules for axes that whole families of operators share, and the helpers that all such rules use. The
// table in operators.cc says which operator has which.
#pragma once

#include <optional>

#include "ir/operators.h"

namespace pipewright::axis_rules {

using Labels = Axes::Labels;

// Rules label leading axes 0, 1, 2 and so on, and the axes that they single out with these.
inline constexpr int kWhole = Axes::kWhole;
inline constexpr int kRows = -2;
inline constexpr int kColumns = -3;
inline constexpr int kSummed = -4;

inline int64_t rank(const TensorType& type) { return std::ssize(type.sizes); }
Labels counted(int64_t axes);
Labels joined(Labels first, const Labels& second);
Labels whole_after(Labels leading, const TensorType& type);
// Returns the labels of an input, which may be absent, that is broadcast to a tensor with these labels.
Labels broadcast_from(const Labels& labels, const OperatorView& op, int input);
// Takes the axes of a loss for each of its terms, and applies the argument `reduction`.
Axes with_reduction(const OperatorView& op, Axes axes);

std::optional<Axes> pointwise_axes(const OperatorView& op);
// The axes that the argument `dim` or `dims` names are whole, and the result may drop them. If it names none, all are
// whole. This is the rule for any operator of LibTorch's that has such an argument and no rule of its own.
std::optional<Axes> named_axes(const OperatorView& op);
// The named axes are reduced.
std::optional<Axes> reduced_axes(const OperatorView& op, Combiner combiner);
template <Combiner::Kind kKind>
std::optional<Axes> reduction_axes(const OperatorView& op) {
  return reduced_axes(op, {kKind});
}
std::optional<Axes> norm_axes(const OperatorView& op);

// These losses have a term for each element, or for each row of a matrix.
std::optional<Axes> elementwise_loss_axes(const OperatorView& op);
std::optional<Axes> row_loss_axes(const OperatorView& op);

std::optional<Axes> outer_axes(const OperatorView& op);
std::optional<Axes> distance_axes(const OperatorView& op);
std::optional<Axes> einsum_axes(const OperatorView& op);

std::optional<Axes> transpose_axes(const OperatorView& op);
std::optional<Axes> permute_axes(const OperatorView& op);
// The result has one more axis than the inputs, or lacks some that have one element.
std::optional<Axes> added_or_dropped_axes(const OperatorView& op);
std::optional<Axes> pad_axes(const OperatorView& op);
// The elements keep their order. An axis survives if the result has one of its size, with as many elements before it.
// Whoever splits that axis must also change the sizes among the arguments.
std::optional<Axes> reshape_axes(const OperatorView& op);

}  // namespace pipewright::axis_rules
