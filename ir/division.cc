#include "ir/division.h"

#include <algorithm>

#include "ir/operators.h"

namespace pipewright {
namespace {

using Segments = decltype(Split::segments);

Division with_result(const Node& node, const std::optional<Split>& result) {
  return {.inputs = std::vector<std::optional<Split>>(node.inputs.size()),
          .outputs = std::vector(node.outputs.size(), result)};
}

bool is_even(const Segments& segments, int64_t unit) {
  return std::ranges::all_of(segments, [&](int64_t segment) { return segment % unit == 0; });
}

// The segments repeat without end. Returns those of the first `period` elements, if they repeat with that period too.
std::optional<Segments> with_period(const Segments& segments, int64_t own_period, int64_t period) {
  constexpr size_t kMostSegments = 4096;
  if (period % own_period != 0 && own_period % period != 0) return std::nullopt;
  Segments first;
  int64_t sum = 0;
  while (sum < period && first.size() < kMostSegments)
    sum += first.emplace_back(segments[first.size() % segments.size()]);
  for (size_t i = 0; i < segments.size(); ++i) {
    if (segments[i] != first[i % first.size()]) return std::nullopt;
  }
  return sum == period ? std::optional(first) : std::nullopt;
}

// In the order of the elements, a split is a run of segments that repeats. Another axis of another shape may give the
// same run.
std::optional<Split> after_reshape(at::IntArrayRef from, at::IntArrayRef to, const Split& split, int ranks) {
  const int64_t inner = c10::multiply_integers(from.slice(split.axis + 1));
  Segments elements = split.segments;
  for (int64_t& segment : elements) segment *= inner;
  for (int axis = 0; axis < std::ssize(to); ++axis) {
    const int64_t unit = c10::multiply_integers(to.slice(axis + 1));
    if (unit == inner && to[axis] == from[split.axis]) return split.along(axis);
    if (!is_even(split.segments, ranks) || !is_even(elements, unit * ranks)) continue;
    if (std::optional<Segments> found = with_period(elements, inner * from[split.axis], unit * to[axis])) {
      for (int64_t& segment : *found) segment /= unit;
      return Split{axis, *found};
    }
  }
  return std::nullopt;
}

// Each slice must consist of whole segments.
std::optional<Division> divide_slices(const Graph& graph, const Node& node, const Split& split,
                                      std::vector<int64_t> begins) {
  Division division = with_result(node, std::nullopt);
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const int64_t length = graph.type(node.outputs[i]).sizes[split.axis];
    Split& own = division.outputs[i].emplace(split.axis);
    for (int64_t start = 0; const int64_t segment : split.segments) {
      if (start >= begins[i] && start + segment <= begins[i] + length) own.segments.push_back(segment);
      start += segment;
    }
    if (length == 0 || own.size() != length) return std::nullopt;
  }
  division.inputs[0] = split;
  division.begins = std::move(begins);
  return division;
}

// The heads of keys and values are fewer than those of the queries, so no label can cover both.
std::optional<Division> divide_grouped_heads(const OperatorView& op, const Split& split, int ranks) {
  const Node& node = op.node;
  Division division = with_result(node, Split{1, {op.result().sizes[1]}});
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    const at::DimVector& sizes = op.input(i).sizes;
    const int axis = static_cast<int>(sizes.size()) - 3;
    if (axis < 0 || sizes[axis] == 1) continue;
    if (sizes[axis] % ranks != 0 || split.segments.size() > 1) return std::nullopt;
    division.inputs[i] = {axis, {sizes[axis]}};
  }
  return division;
}

std::optional<Division> divide_by_label(const OperatorView& op, const Axes& axes, int label, const Split& split) {
  const Node& node = op.node;
  if (label == Axes::kWhole || axes.later_results || axes.packed) return std::nullopt;
  const auto split_in = [&](const Axes::Labels& labels) {
    const auto* found = std::ranges::find(labels, label);
    return found != labels.end() ? std::optional(split.along(static_cast<int>(found - labels.begin()))) : std::nullopt;
  };
  Division division = with_result(node, split_in(axes.result));
  for (int i = 0; i < std::ssize(node.inputs); ++i) {
    if (std::ranges::count(axes.inputs[i], label) > 1) return std::nullopt;
    division.inputs[i] = split_in(axes.inputs[i]);
  }
  const auto is_unlike_first = [&](ValueId output) {
    return output != kNoValue && op.graph.type(output).sizes.size() != axes.result.size();
  };
  if (std::ranges::any_of(node.outputs, is_unlike_first)) return std::nullopt;
  if (division.outputs.front()) return division;

  const OperatorDefinition& definition = *node.op->definition;
  const bool is_sum = axes.combiner == Combiner() && node.outputs.size() == 1 && node.writes.empty() &&
                      at::isFloatingType(op.result().dtype) &&
                      (definition.arithmetic != nullptr || definition.linearity != Linearity::kNone);
  division.is_partial = true;
  if (axes.addend && *axes.addend < std::ssize(node.inputs)) division.addend = axes.addend;
  return is_sum ? std::optional(division) : std::nullopt;
}

// Other random operators, and other writes, depend on where an element is in the whole.
bool can_run_on_parts(const Graph& graph, const Node& node) {
  if (node.op == nullptr || node.op->is_custom() || node.spans_replicas || node.is_check()) return false;
  const auto is_strided = [&](ValueId input) {
    return graph.type(input).strides.size() == graph.type(input).sizes.size();
  };
  const bool writes_first_input =
      node.writes.size() == 1 && node.writes[0].input == 0 && !node.writes[0].view && node.outputs.size() == 2;
  return std::ranges::all_of(node.inputs, is_strided) && (node.writes.empty() || writes_first_input) &&
         node.op->contents_read(node.arguments) == OperatorInfo::Reads::kNothing &&
         (!node.draw || node.is("dropout") || node.is("dropout_") || node.is("scaled_dot_product_attention"));
}

}  // namespace

bool is_reshape(const Graph& graph, const Node& node) {
  return node.op != nullptr && node.op->definition->movement == Movement::kReshape && node.writes.empty() &&
         graph.type(node.inputs[0]).dtype == graph.type(node.result()).dtype;
}

std::optional<std::vector<int64_t>> slice_begins(const Graph& graph, const Node& node, int axis) {
  if (node.op == nullptr || node.op->definition->movement != Movement::kCut || !node.is_view) return std::nullopt;
  const TensorType& whole = graph.type(node.inputs[0]);
  std::vector<int64_t> begins;
  for (const ValueId output : node.outputs) {
    if (output == kNoValue || whole.strides[axis] == 0) return std::nullopt;
    TensorType part = graph.type(output);
    begins.push_back((part.offset - whole.offset) / whole.strides[axis]);
    part.sizes[axis] = whole.sizes[axis];
    if (part.sizes != whole.sizes || part.strides != whole.strides) return std::nullopt;
  }
  return begins;
}

std::optional<Division> divide(const Graph& graph, const Node& node, int input, const Split& split, int ranks) {
  if (!can_run_on_parts(graph, node)) return std::nullopt;
  const OperatorView op{graph, node};
  if (is_reshape(graph, node)) {
    if (op.result().numel() == 0) return std::nullopt;
    const std::optional<Split> moved = after_reshape(op.input(0).sizes, op.result().sizes, split, ranks);
    if (input != 0 || !moved) return std::nullopt;
    Division division = with_result(node, moved);
    division.inputs[0] = split;
    return division;
  }
  if (std::optional<std::vector<int64_t>> begins = input == 0 ? slice_begins(graph, node, split.axis) : std::nullopt)
    return divide_slices(graph, node, split, *std::move(begins));
  if (node.is("scaled_dot_product_attention") && op.argument(7).toBool() && op.result().sizes.size() == 4 &&
      split.axis == 1 && input < 3) {
    return divide_grouped_heads(op, split, ranks);
  }
  const std::optional<Axes> axes = axes_of(graph, node);
  if (!axes) return std::nullopt;
  // Each rank looks up the rows that it has, and gives zeros for the others.
  if (node.is("embedding") && input == 0 && split.axis == 0 && split.segments.size() == 1)
    return Division{.inputs = {split, std::nullopt}, .outputs = {std::nullopt}, .is_partial = true};
  return divide_by_label(op, *axes, axes->inputs[input][split.axis], split);
}

}  // namespace pipewright
