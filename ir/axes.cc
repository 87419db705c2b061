#include "ir/axes.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "ir/operators.h"

namespace pipewright {
namespace {

// A rule labels axes by their position alone. This makes whole each axis that is broadcast, and fails if the labels do
// not fit the sizes, as for an unusual form of the operator.
bool fit_to_sizes(Axes& axes, const OperatorView& view) {
  if (axes.inputs.size() < view.node.inputs.size() || axes.result.size() != view.result().sizes.size()) return false;
  axes.inputs.resize(view.node.inputs.size());
  absl::flat_hash_map<int, int64_t> sizes;
  for (size_t axis = 0; axis < axes.result.size(); ++axis) sizes[axes.result[axis]] = view.result().sizes[axis];
  for (int input = 0; input < std::ssize(axes.inputs); ++input) {
    Axes::Labels& labels = axes.inputs[input];
    const at::DimVector& own = view.input(input).sizes;
    if (labels.size() != own.size()) return false;
    for (size_t axis = 0; axis < own.size(); ++axis) {
      if (labels[axis] == Axes::kWhole || sizes.try_emplace(labels[axis], own[axis]).first->second == own[axis])
        continue;
      if (own[axis] != 1) return false;
      labels[axis] = Axes::kWhole;
    }
  }
  return true;
}

}  // namespace

std::optional<Axes> axes_of(const Graph& graph, const Node& node) {
  if (node.op == nullptr || node.op->definition->axes == nullptr || node.inputs.empty()) return std::nullopt;
  const bool has_result = std::ranges::count(node.outputs, kNoValue) < std::ssize(node.outputs);
  if (!has_result || node.write_through_view() != nullptr) return std::nullopt;
  const OperatorView view{graph, node};
  try {
    std::optional<Axes> axes = node.op->definition->axes(view);
    return axes && fit_to_sizes(*axes, view) ? axes : std::nullopt;
  } catch (const c10::IndexError&) {
    return std::nullopt;  // An argument called `dim` names no axis of the inputs.
  }
}

std::string to_string(const Axes& axes) {
  std::string text;
  absl::flat_hash_map<int, char> letters{{Axes::kWhole, '.'}};
  const auto append = [&](const Axes::Labels& labels) {
    for (const int label : labels)
      text += letters.try_emplace(label, static_cast<char>('a' + (letters.size() - 1) % 26)).first->second;
  };
  for (const Axes::Labels& labels : axes.inputs) {
    if (&labels != &axes.inputs.front()) text += ',';
    append(labels);
  }
  text += "->";
  append(axes.result);
  constexpr const char* kCombiners[] = {"", " mean", " norm", " logsumexp", " max", " min", " product", " variance"};
  text += kCombiners[static_cast<int>(axes.combiner.kind)];
  return text;
}

}  // namespace pipewright
