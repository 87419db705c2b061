#include "passes/split_choice.h"

#include <absl/container/btree_set.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <ranges>

#include "ir/operators.h"
#include "passes/split_flow.h"

namespace pipewright {
namespace {

using Positions = absl::btree_set<int64_t>;

constexpr std::string_view kTooSmall = "a split would cost more in collectives than it saves";

std::optional<int> axis_of(const Axes::Labels& labels, int label) {
  const auto* found = std::ranges::find(labels, label);
  return label != Axes::kWhole && found != labels.end() ? std::optional<int>(found - labels.begin()) : std::nullopt;
}

bool is_product(const Node& node) {
  return node.op != nullptr && !node.draw && (node.op->definition->arithmetic != nullptr || node.is("einsum"));
}

class Chooser {
 public:
  Chooser(const Graph& graph, int parameters, int ranks)
      : graph_(graph), ranks_(ranks), flow_(graph, ranks), choices_(parameters), users_(graph.values.size()) {
    std::vector<int64_t> elements(parameters);
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) {
        users_[input].push_back(&node);
        if (is_parameter(input)) elements[graph.values[input].index] = graph.type(input).numel();
      }
    }
    for (const int64_t count : elements) all_elements_ += count;
  }

  std::vector<SplitChoice> run() && {
    for (const Node& node : graph_.nodes) {
      if (is_product(node)) choose_for_product(node);
      if (node.is("embedding")) choose_for_table(node);
      follow(node);
    }
    for (SplitChoice& choice : choices_) {
      if (choice.split) choice.why_whole.clear();
      if (!choice.split && choice.why_whole.empty()) choice.why_whole = "the step does not use it";
    }
    return std::move(choices_);
  }

 private:
  bool is_parameter(ValueId value) const { return graph_.values[value].source == Value::Source::kParameter; }
  SplitChoice& choice_for(ValueId parameter) { return choices_[graph_.values[parameter].index]; }

  // A vector that meets a split axis, such as a bias, is split with it.
  void follow(const Node& node) {
    for (const ValueId input : node.inputs) {
      if (is_parameter(input)) flow_[input].split = choice_for(input).split;
    }
    const std::optional<Division> division = flow_.choose(node);
    flow_.pass(node, division);
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!is_parameter(node.inputs[i]) || choice_for(node.inputs[i]).split) continue;
      SplitChoice& choice = choice_for(node.inputs[i]);
      const bool is_vector = graph_.type(node.inputs[i]).sizes.size() <= 1;
      if (is_vector && division) choice.split = division->inputs[i];
      if (!choice.why_whole.empty()) continue;
      choice.why_whole = is_vector ? "they are vectors that meet no split axis"
                                   : absl::StrCat("no rule splits the weight of ", node.name());
    }
  }

  // If the weight is a parameter, or a view or a cast of one, this splits that parameter, unless it is split already.
  // Without a split it gives the reason.
  void settle(ValueId weight, std::optional<Split> split, std::string_view why_whole = {}) {
    std::vector<const Node*> between;
    for (const Node* node = graph_.producer(weight); node != nullptr; node = graph_.producer(weight)) {
      const std::optional<Axes> axes = node->inputs.size() == 1 ? axes_of(graph_, *node) : std::nullopt;
      const std::optional<int> axis = axes && split ? axis_of(axes->inputs[0], axes->result[split->axis]) : 0;
      if (!axes || !axis) return;
      if (split) split->axis = *axis;
      between.push_back(node);
      weight = node->inputs[0];
    }
    if (!is_parameter(weight) || choice_for(weight).split) return;
    choice_for(weight) = {split, std::string(why_whole)};
    for (const Node* node : std::views::reverse(between)) follow(*node);
  }

  // An uneven split leaves every rank two elements or more, so that none broadcasts where the others do not.
  void settle_axis(ValueId weight, int axis, const Positions& borders) {
    const int64_t size = graph_.type(weight).sizes[axis];
    Split split{axis};
    for (const int64_t border : borders) {
      if (border > 0 && border < size) split.segments.push_back(border - split.size());
    }
    split.segments.push_back(size - split.size());
    if (std::ranges::all_of(split.segments, [&](int64_t segment) { return segment % ranks_ == 0; }))
      return settle(weight, split);
    split.segments = {size};
    if (split.size_of({ranks_ - 1, ranks_}) >= 2) return settle(weight, split);
    settle(weight, std::nullopt, "the axis is too short for the ranks");
  }

  void choose_for_table(const Node& node) {
    if (100 * graph_.type(node.inputs[0]).numel() < all_elements_) return settle(node.inputs[0], {}, kTooSmall);
    settle_axis(node.inputs[0], 0, {});
  }

  void choose_for_product(const Node& node) {
    const std::optional<Axes> axes = axes_of(graph_, node);
    for (int i = 0; axes && i < std::ssize(node.inputs); ++i) {
      const bool is_matrix = axes->inputs[i].size() >= 2 && i != axes->addend;
      if (is_matrix && flow_[node.inputs[i]].is_weight && !take_rows(node, *axes, i)) take_columns(node, *axes, i);
    }
  }

  bool take_rows(const Node& node, const Axes& axes, int weight) {
    for (int other = 0; other < std::ssize(node.inputs); ++other) {
      const std::optional<Split>& split = flow_[node.inputs[other]].split;
      const int label = split && other != weight ? axes.inputs[other][split->axis] : Axes::kWhole;
      const std::optional<int> axis = axis_of(axes.inputs[weight], label);
      if (!axis || axis_of(axes.result, label)) continue;
      settle(node.inputs[weight], split->along(*axis));
      return true;
    }
    return false;
  }

  // A narrow result, such as a router's or an adapter's, is cheaper to compute for each rank's own tokens.
  void take_columns(const Node& node, const Axes& axes, int weight) {
    constexpr int64_t kNarrow = 64;
    const TensorType& type = graph_.type(node.inputs[weight]);
    for (int axis = 0; axis < std::ssize(type.sizes); ++axis) {
      const int label = axes.inputs[weight][axis];
      const auto is_shared = [&](int other) {
        return other != weight && other != axes.addend && axis_of(axes.inputs[other], label);
      };
      const std::optional<int> in_result = axis_of(axes.result, label);
      if (!in_result || std::ranges::any_of(std::views::iota(0, static_cast<int>(node.inputs.size())), is_shared))
        continue;
      const int64_t columns = type.sizes[axis];
      if (columns <= kNarrow && 8 * columns * columns <= type.numel())
        return settle(node.inputs[weight], {}, kTooSmall);
      Positions borders;
      add_borders(node.result(), *in_result, 1, 0, borders);
      return settle_axis(node.inputs[weight], axis, borders);
    }
  }

  // Finds where the next few operators cut an axis of a value, in units of `unit`.
  void add_borders(ValueId value, int axis, int64_t unit, int depth, Positions& borders) const {
    constexpr int kDeepest = 8;
    constexpr int64_t kMostPacked = 8;
    const at::IntArrayRef sizes = graph_.type(value).sizes;
    for (const Node* user : users_[value]) {
      if (depth == kDeepest || user->op == nullptr || user->op->definition->arithmetic != nullptr) continue;
      if (const auto begins = slice_begins(graph_, *user, axis)) {
        for (size_t i = 0; const int64_t begin : *begins)
          borders.insert({unit * begin, unit * (begin + graph_.type(user->outputs[i++]).sizes[axis])});
      }
      if (is_reshape(graph_, *user)) {
        const at::IntArrayRef to = graph_.type(user->result()).sizes;
        for (int outer = 0; outer < std::ssize(to); ++outer) {
          const bool starts_alike =
              c10::multiply_integers(to.slice(0, outer)) == c10::multiply_integers(sizes.slice(0, axis));
          if (starts_alike && to[outer] > 1 && sizes[axis] % to[outer] == 0)
            add_borders(user->result(), outer, unit * sizes[axis] / to[outer], depth + 1, borders);
        }
      } else if (const std::optional<Axes> axes = axes_of(graph_, *user)) {
        const int label = axes->inputs[std::ranges::find(user->inputs, value) - user->inputs.begin()][axis];
        if (const auto kept = axis_of(axes->result, label))
          add_borders(user->result(), *kept, unit, depth + 1, borders);
        const bool unpacks = label == Axes::kWhole && (user->is("select") || user->is("unbind"));
        for (int64_t i = 0; unpacks && sizes[axis] <= kMostPacked && i < sizes[axis]; ++i) borders.insert(unit * i);
      }
    }
  }

  const Graph& graph_;
  int ranks_;
  SplitFlow flow_;
  std::vector<SplitChoice> choices_;
  std::vector<std::vector<const Node*>> users_;  // This is indexed by value.
  int64_t all_elements_ = 0;
};

}  // namespace

std::vector<SplitChoice> choose_splits(const Graph& graph, int parameters, int ranks) {
  return Chooser(graph, parameters, ranks).run();
}

}  // namespace pipewright
