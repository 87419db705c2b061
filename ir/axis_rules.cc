#include "ir/axis_rules.h"

#include <ATen/core/Reduction.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <numeric>

namespace pipewright::axis_rules {
namespace {

// Returns the axes that an argument names, in a tensor that has `axes` of them. No name at all stands for every axis.
Labels axes_in(const c10::IValue* argument, int64_t axes) {
  at::DimVector named;
  if (argument != nullptr && argument->isInt()) named = {argument->toInt()};
  if (argument != nullptr && argument->isIntList()) named = argument->toDimVector();
  if (named.empty() || axes == 0) return counted(axes);
  Labels wrapped;
  for (const int64_t axis : named) wrapped.push_back(static_cast<int>(c10::maybe_wrap_dim(axis, axes)));
  return wrapped;
}

Labels named_in(const OperatorView& op, int64_t axes) {
  const c10::IValue* argument = op.argument_named("dim");
  return axes_in(argument != nullptr ? argument : op.argument_named("dims"), axes);
}

int64_t highest_rank(const OperatorView& op) {
  int64_t highest = 0;
  for (const ValueId input : op.node.inputs) highest = std::max(highest, rank(op.graph.type(input)));
  return highest;
}

Labels whole_at(const Labels& named, int64_t axes) {
  Labels labels = counted(axes);
  for (const int axis : named) labels[axis] = kWhole;
  return labels;
}

// Drops the whole axes, unless the result has kept them.
Labels fit_to_result(Labels labels, const OperatorView& op) {
  if (rank(op.result()) < std::ssize(labels)) labels.erase(std::ranges::remove(labels, kWhole).begin(), labels.end());
  return labels;
}

Axes broadcast_all(const Labels& labels, const OperatorView& op) {
  Axes axes{.result = labels};
  for (int i = 0; i < std::ssize(op.node.inputs); ++i) axes.inputs.push_back(broadcast_from(labels, op, i));
  return axes;
}

// A letter is its own label. The axes of an ellipsis are counted back from its end, after all letters.
Labels einsum_labels(std::string_view term, const TensorType& type) {
  constexpr int kEllipsis = 256;
  Labels labels;
  for (const char letter : term) {
    if (letter != '.') labels.push_back(letter);
    for (int64_t left = letter == '.' ? rank(type) - std::ssize(term) + 1 : 0; left > 0; --left)
      labels.push_back(kEllipsis + static_cast<int>(left));
  }
  return labels;
}

}  // namespace

Labels counted(int64_t axes) {
  Labels labels(std::max<int64_t>(axes, 0));
  std::iota(labels.begin(), labels.end(), 0);
  return labels;
}

Labels joined(Labels first, const Labels& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Labels whole_after(Labels leading, const TensorType& type) {
  leading.resize(rank(type), kWhole);
  return leading;
}

Labels broadcast_from(const Labels& labels, const OperatorView& op, int input) {
  const int64_t axes = input < std::ssize(op.node.inputs) ? std::min(rank(op.input(input)), std::ssize(labels)) : 0;
  return {labels.end() - axes, labels.end()};
}

Axes with_reduction(const OperatorView& op, Axes axes) {
  const int64_t reduction = op.argument_named("reduction")->toInt();
  if (reduction != at::Reduction::None) axes.result.clear();
  if (reduction == at::Reduction::Mean) axes.combiner.kind = Combiner::Kind::kMean;
  return axes;
}

std::optional<Axes> pointwise_axes(const OperatorView& op) { return broadcast_all(counted(rank(op.result())), op); }

std::optional<Axes> named_axes(const OperatorView& op) {
  const int64_t count = highest_rank(op);
  const Labels labels = whole_at(named_in(op, count), count);
  Axes axes{.result = fit_to_result(labels, op)};
  if (std::ranges::count(labels, kWhole) == count) axes.result = whole_after({}, op.result());
  for (int i = 0; i < std::ssize(op.node.inputs); ++i)
    axes.inputs.push_back(rank(op.input(i)) == count ? labels : whole_after({}, op.input(i)));
  return axes;
}

std::optional<Axes> reduced_axes(const OperatorView& op, Combiner combiner) {
  // Some overloads of max and min compare two tensors, and others also say where the extreme is.
  if (op.argument_named("other") != nullptr) return pointwise_axes(op);
  if (op.node.outputs.size() > 1) return named_axes(op);
  const int64_t count = rank(op.input(0));
  const Labels named = named_in(op, count);
  Axes axes = broadcast_all(counted(count), op);
  axes.result = std::ssize(named) == count ? whole_after({}, op.result()) : fit_to_result(whole_at(named, count), op);
  axes.combiner = combiner;
  return axes;
}

// The arguments are (input, order, ...). Of the norms of a matrix, only Frobenius's is that of its elements.
std::optional<Axes> norm_axes(const OperatorView& op) {
  const c10::IValue& order = op.argument(1);
  const bool is_number = order.isScalar() && !op.node.is("frobenius_norm");
  const bool is_of_matrix = op.node.is("linalg_norm") && named_in(op, rank(op.input(0))).size() == 2;
  if ((is_number && is_of_matrix) || (order.isString() && order.toStringRef() != "fro")) return named_axes(op);
  const double power = is_number ? order.toScalar().toDouble() : 2;
  return reduced_axes(op, power == 0 ? Combiner() : Combiner{Combiner::Kind::kNorm, power});
}

std::optional<Axes> elementwise_loss_axes(const OperatorView& op) {
  return with_reduction(op, broadcast_all(counted(highest_rank(op)), op));
}

std::optional<Axes> row_loss_axes(const OperatorView& op) {
  if (rank(op.input(0)) != 2) return std::nullopt;
  const std::optional<int> class_weights = op.node.op->handle.schema().argumentIndexWithName("weight");
  Axes axes{.result = {kRows}};
  for (int i = 0; i < std::ssize(op.node.inputs); ++i)
    axes.inputs.push_back(whole_after({op.node.slots[i].argument == class_weights ? kWhole : kRows}, op.input(i)));
  return with_reduction(op, std::move(axes));
}

std::optional<Axes> outer_axes(const OperatorView& /*op*/) { return Axes{{{kRows}, {kColumns}}, {kRows, kColumns}}; }

std::optional<Axes> distance_axes(const OperatorView& op) {
  const Labels batch = counted(rank(op.result()) - 2);
  return Axes{
      {broadcast_from(joined(batch, {kRows, kWhole}), op, 0), broadcast_from(joined(batch, {kColumns, kWhole}), op, 1)},
      joined(batch, {kRows, kColumns})};
}

// The arguments are (equation, operands, ...).
std::optional<Axes> einsum_axes(const OperatorView& op) {
  const std::string equation = absl::StrReplaceAll(op.argument(0).toStringRef(), {{" ", ""}, {"...", "."}});
  auto [operands, result] = std::pair<std::string, std::string>(absl::StrSplit(equation, "->"));
  if (equation == operands) {
    // The implicit result has the ellipsis, and then the letters that occur once, in order.
    std::ranges::copy_if(operands, std::back_inserter(result),
                         [&](char letter) { return letter > '.' && std::ranges::count(equation, letter) == 1; });
    std::ranges::sort(result);
    result.insert(0, ".");
  }
  Axes axes{.result = einsum_labels(result, op.result())};
  for (const std::string_view term : absl::StrSplit(operands, ','))
    axes.inputs.push_back(einsum_labels(term, op.input(static_cast<int>(axes.inputs.size()))));
  return axes;
}

// The arguments are (input, axis, axis), or the input alone if the last two axes are swapped or all are reversed.
std::optional<Axes> transpose_axes(const OperatorView& op) {
  const int64_t count = rank(op.input(0));
  Axes axes{{counted(count)}, counted(count)};
  if (count < 2) return axes;
  if (op.node.arguments.size() == 1) {
    std::reverse(op.node.is("mT") ? axes.result.end() - 2 : axes.result.begin(), axes.result.end());
  } else {
    std::swap(axes.result[axes_in(&op.argument(1), count)[0]], axes.result[axes_in(&op.argument(2), count)[0]]);
  }
  return axes;
}

// The arguments are (input, axes in their new order), or (input, axes that move, where they go).
std::optional<Axes> permute_axes(const OperatorView& op) {
  const int64_t count = rank(op.input(0));
  const Labels moved = axes_in(&op.argument(1), count);
  if (op.node.arguments.size() == 2) return Axes{{counted(count)}, moved};
  Axes axes{{counted(count)}, Labels(count, kWhole)};
  for (size_t i = 0; const int place : axes_in(&op.argument(2), count)) axes.result[place] = moved[i++];
  for (const int axis : whole_at(moved, count)) {
    if (axis != kWhole) *std::ranges::find(axes.result, kWhole) = axis;
  }
  return axes;
}

std::optional<Axes> added_or_dropped_axes(const OperatorView& op) {
  const int64_t count = rank(op.input(0));
  Labels labels = counted(count);
  if (rank(op.result()) <= count) {
    for (const int axis : named_in(op, count)) labels[axis] = op.input(0).sizes[axis] == 1 ? kWhole : axis;
    return Axes{{labels}, fit_to_result(labels, op)};
  }
  // A sliding window, as in unfold, spans one axis and becomes the last.
  if (const c10::IValue* spanned = op.argument_named("dimension")) labels = whole_at(axes_in(spanned, count), count);
  const c10::IValue* place = op.argument_named("dim");
  Axes axes{std::vector(op.node.inputs.size(), labels), labels};
  axes.result.insert(axes.result.begin() + (place != nullptr ? axes_in(place, count + 1)[0] : count), kWhole);
  return axes;
}

// The arguments are (input, amounts before and after each axis from the last one back, ...).
std::optional<Axes> pad_axes(const OperatorView& op) {
  Labels labels = counted(rank(op.input(0)));
  for (size_t i = 0; const int64_t amount : op.argument(1).toDimVector()) {
    if (amount != 0) labels[labels.size() - 1 - i / 2] = kWhole;
    ++i;
  }
  return Axes{{labels}, labels};
}

std::optional<Axes> reshape_axes(const OperatorView& op) {
  const at::DimVector& from = op.input(0).sizes;
  const at::DimVector& to = op.result().sizes;
  if (op.input(0).dtype != op.result().dtype) return std::nullopt;
  Axes axes{{Labels(from.size(), kWhole)}, Labels(to.size(), kWhole)};
  const auto before = [](const at::DimVector& sizes, size_t axis) {
    return c10::multiply_integers(sizes.begin(), sizes.begin() + axis);
  };
  for (size_t i = 0; i < from.size(); ++i) {
    for (size_t j = 0; j < to.size(); ++j) {
      if (from[i] > 1 && from[i] == to[j] && before(from, i) == before(to, j) && before(from, i) > 0)
        axes.inputs[0][i] = axes.result[j] = static_cast<int>(i);
    }
  }
  return axes;
}

}  // namespace pipewright::axis_rules
