#include "engine/loss/microbatch_terms.h"

#include <ATen/ATen.h>
#include <ATen/core/Reduction.h>
#include <absl/container/flat_hash_set.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "engine/loss/terms.h"

namespace pipewright {
namespace {

struct Part {
  ValueId value;  // kNoValue stands for the number 1.
  double coefficient;
};

std::optional<int64_t> reduction_of(const Node& node) {
  const std::optional<int> index = node.op->handle.schema().argumentIndexWithName("reduction");
  return index && node.arguments[*index].isInt() ? std::optional(node.arguments[*index].toInt()) : std::nullopt;
}

bool divides(const Node& node) { return node.is("div") || node.is("div_"); }

bool keeps_rows(const Node& node) {
  static const auto& names = *new absl::flat_hash_set<std::string_view>{
      "addmm", "dropout", "gelu", "layer_norm", "linear", "log_softmax", "softmax", "squeeze", "to", "unsqueeze"};
  return node.op->handle.hasTag(at::Tag::pointwise) || names.contains(node.op->builtin) ||
         reduction_of(node) == at::Reduction::None;
}

class Splitter {
 public:
  explicit Splitter(const Recording& recording) : recording_(recording), graph_(recording.graph) {}

  bool is_sum(ValueId value) const {
    const Node* node = operator_of(value);
    return node != nullptr && (node->is("sum") || reduction_of(*node) == at::Reduction::Sum);
  }

  bool is_quotient(ValueId value) const {
    const Node* node = operator_of(value);
    return node != nullptr && divides(*node) && divisor_of_sum(value);
  }

  // Returns the count that `value` is a mean over, if that can be seen.
  std::optional<double> denominator(ValueId value) const {
    const Node* node = operator_of(value);
    if (node == nullptr) return std::nullopt;
    if (divides(*node)) return divisor_of_sum(value);
    if (!node->is("mean") && reduction_of(*node) != at::Reduction::Mean) return std::nullopt;
    if (node->op->counts_labels()) return recording_.label_counts.at(value);
    if (!is_selection(node->inputs[0])) return std::nullopt;
    return static_cast<double>(graph_.type(node->inputs[0]).numel());
  }

  // Returns `value` as a weighted sum of other numbers, or no parts if it is not such a sum.
  std::vector<Part> parts(ValueId value) const {
    const Node* node = operator_of(value);
    if (node == nullptr) return {};
    if (std::ranges::any_of(node->writes, [](const Node::Write& write) { return write.view || write.detached; }))
      return {};
    const std::string_view name = absl::StripSuffix(node->op->builtin, "_");
    const ValueIds& inputs = node->inputs;
    if (name == "sum" || name == "mean") return reduced_parts(inputs[0], name == "mean");
    if (!all_numbers(*node)) return {};

    if ((name == "add" || name == "sub" || name == "rsub") && node->arguments.size() == 3) {
      const Part second = inputs.size() == 2 ? Part{inputs[1], 1} : Part{kNoValue, constant(*node, 1).value()};
      const double alpha = node->arguments[2].toScalar().toDouble();
      if (name == "rsub") return {{inputs[0], -alpha}, second};
      return {{inputs[0], 1}, {second.value, second.coefficient * (name == "add" ? alpha : -alpha)}};
    }
    if ((name == "mul" || name == "div") && node->arguments.size() == 2) {
      if (const auto factor = constant(*node, 1)) return {{inputs[0], name == "mul" ? *factor : 1 / *factor}};
      if (const auto factor = constant(*node, 0); factor && name == "mul") return {{inputs[1], *factor}};
    }
    if (name == "neg") return {{inputs[0], -1}};
    const bool keeps_number = node->is_view || name == "to" || name == "clone";
    if (keeps_number && at::isFloatingType(graph_.type(value).dtype)) return {{inputs[0], 1}};
    return {};
  }

 private:
  const Node* operator_of(ValueId value) const {
    const Node* node = value == kNoValue ? nullptr : graph_.producer(value);
    return node != nullptr && node->op != nullptr ? node : nullptr;
  }

  bool all_numbers(const Node& node) const {
    return std::ranges::all_of(node.inputs, [&](ValueId input) {
      return graph_.type(input).numel() == 1 && !at::isComplexType(graph_.type(input).dtype);
    });
  }

  // Returns the argument, if it is a number or a known tensor.
  std::optional<double> constant(const Node& node, int argument) const {
    const std::optional<int> input = node.input_for(argument);
    if (!input) return node.arguments[argument].toScalar().toDouble();
    const Value& value = graph_.values[node.inputs[*input]];
    if (value.source != Value::Source::kKnown) return std::nullopt;
    return recording_.known[value.index].item<double>();
  }

  // An axis of one element does not make a number: it may be the rows of a small microbatch.
  std::vector<Part> reduced_parts(ValueId input, bool mean) const {
    if (graph_.type(input).sizes.empty()) return {{input, 1}};
    const Node* list = operator_of(input);
    if (list == nullptr || !list->is("stack")) return {};
    std::vector<Part> result;
    for (const ValueId element : list->inputs) {
      if (!graph_.type(element).sizes.empty()) return {};
      result.push_back({element, mean ? 1.0 / static_cast<double>(list->inputs.size()) : 1});
    }
    return result;
  }

  // Returns all that the sum is divided by, in an expression like -0.5 * (losses * mask).sum() / mask.sum().
  std::optional<double> divisor_of_sum(ValueId value) const {
    double divisor = 1;
    for (std::vector<Part> inner = parts(value); inner.size() == 1; inner = parts(value)) {
      if (divides(*operator_of(value))) divisor *= std::abs(constant(*operator_of(value), 1).value());
      value = inner.front().value;
    }
    return is_sum(value) ? std::optional(divisor) : std::nullopt;
  }

  // Returns whether the value's rows are those that a mask picked, as in (hidden.index({mask}) - targets).square().
  bool is_selection(ValueId value) const {
    absl::flat_hash_set<ValueId> seen;
    for (std::vector<ValueId> pending{value}; !pending.empty();) {
      const ValueId next = pending.back();
      pending.pop_back();
      const Node* node = operator_of(next);
      if (node == nullptr || !seen.insert(next).second) continue;
      if ((node->is("masked_select") || node->is("index")) && graph_.type(node->inputs.back()).dtype == at::kBool)
        return true;
      if (keeps_rows(*node)) pending.insert(pending.end(), node->inputs.begin(), node->inputs.end());
    }
    return false;
  }

  const Recording& recording_;
  const Graph& graph_;
};

}  // namespace

bool weigh_microbatch(Recording& recording) {
  const ValueId loss = recording.loss;
  if (recording.weight) {
    begin_terms(recording, {0, *recording.weight});
    add_term(recording, loss, {1, 1, true});
    return false;
  }

  // The latest value goes first, so that each is taken apart once, with the sum of its coefficients.
  const Splitter splitter(recording);
  std::map<std::pair<ValueId, bool>, double> pending{{{loss, true}, 1}};
  std::map<std::pair<ValueId, bool>, double> terms;
  while (!pending.empty()) {
    auto entry = pending.extract(std::prev(pending.end()));
    const auto [value, differentiable] = entry.key();
    const std::vector<Part> parts = splitter.is_quotient(value) ? std::vector<Part>() : splitter.parts(value);
    const bool flows = !parts.empty() && differentiable && recording.graph.producer(value)->grad_mode &&
                       recording.graph.type(value).requires_grad;
    for (const Part& part : parts) pending[{part.value, flows}] += entry.mapped() * part.coefficient;
    if (parts.empty()) terms.insert(std::move(entry));
  }

  begin_terms(recording, {static_cast<double>(recording.rows)});
  for (const auto& [key, coefficient] : terms) {
    const std::optional<double> denominator = splitter.denominator(key.first);
    if (denominator) recording.pool_weights.push_back(*denominator);
    const int pool = denominator ? static_cast<int>(recording.pool_weights.size() - 1) : 0;
    add_term(recording, key.first == kNoValue ? add_one(recording) : key.first, {coefficient, pool, key.second});
  }
  return terms.size() == 1 && terms.begin()->second == 1 && splitter.is_sum(terms.begin()->first.first);
}

}  // namespace pipewright
