#include "tracer/loss_terms.h"

#include <ATen/ATen.h>
#include <ATen/core/Reduction.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "pipewright/error.h"

namespace pipewright {
namespace {

using Read = absl::FunctionRef<at::Tensor(ValueId)>;

struct Part {
  ValueId value;
  double coefficient;
};

std::optional<int64_t> reduction_of(const Node& node) {
  const std::optional<int> index = node.op->handle.schema().argumentIndexWithName("reduction");
  return index && node.arguments[*index].isInt() ? std::optional(node.arguments[*index].toInt()) : std::nullopt;
}

class Splitter {
 public:
  Splitter(const Recording& recording, Read read) : recording_(recording), graph_(recording.graph), read_(read) {}

  bool is_sum(ValueId value) const {
    const Node* node = operator_of(value);
    return node != nullptr && (node->is("sum") || reduction_of(*node) == at::Reduction::Sum);
  }

  // What `value` is a mean over, if that can be seen.
  std::optional<double> denominator(ValueId value) const {
    const Node* node = operator_of(value);
    if (node == nullptr) return std::nullopt;
    if (node->is("cross_entropy_loss") || node->is("nll_loss_nd") || node->is("nll_loss") || node->is("nll_loss2d")) {
      return reduction_of(*node) == at::Reduction::Mean ? std::optional(count_labels(*node)) : std::nullopt;
    }
    if (is_sum_over_count(*node)) return constant(*node, 1);
    if (node->is("mean") && is_selection(node->inputs[0]))
      return static_cast<double>(graph_.type(node->inputs[0]).numel());
    return std::nullopt;
  }

  // `value` as a weighted sum of other numbers. Empty if it is none.
  std::vector<Part> parts(ValueId value) const {
    const Node* node = operator_of(value);
    if (node == nullptr || is_sum_over_count(*node)) return {};
    if (std::ranges::any_of(node->writes, [](const Node::Write& write) { return write.view || write.detached; }))
      return {};
    const std::string_view name = absl::StripSuffix(node->op->builtin, "_");
    const ValueIds& inputs = node->inputs;

    if (const Node* list = operator_of(inputs[0]);
        (name == "sum" || name == "mean") && list != nullptr && list->is("stack") && all_numbers(*list)) {
      std::vector<Part> result;
      for (const ValueId input : list->inputs)
        result.push_back({input, name == "sum" ? 1 : 1.0 / static_cast<double>(list->inputs.size())});
      return result;
    }
    if (!all_numbers(*node)) return {};
    if ((name == "add" || name == "sub") && inputs.size() == 2 && node->arguments.size() == 3) {
      return {{inputs[0], 1}, {inputs[1], node->arguments[2].toScalar().toDouble() * (name == "add" ? 1 : -1)}};
    }
    if ((name == "mul" || name == "div") && node->arguments.size() == 2) {
      if (const auto factor = constant(*node, 1)) return {{inputs[0], name == "mul" ? *factor : 1 / *factor}};
      if (const auto factor = constant(*node, 0); factor && name == "mul") return {{inputs[1], *factor}};
    }
    if (name == "neg") return {{inputs[0], -1}};
    const bool keeps_number = node->is_view || name == "to" || name == "clone" || name == "sum" || name == "mean";
    if (keeps_number && at::isFloatingType(graph_.type(value).dtype)) return {{inputs[0], 1}};
    return {};
  }

 private:
  const Node* operator_of(ValueId value) const {
    const Node* node = graph_.producer(value);
    return node != nullptr && node->op != nullptr ? node : nullptr;
  }

  bool all_numbers(const Node& node) const {
    return std::ranges::all_of(node.inputs, [&](ValueId input) {
      return graph_.type(input).numel() == 1 && !at::isComplexType(graph_.type(input).dtype);
    });
  }

  // The argument, if it is a number or a known tensor.
  std::optional<double> constant(const Node& node, int argument) const {
    const std::optional<int> input = node.input_for(argument);
    if (!input) return node.arguments[argument].toScalar().toDouble();
    const Value& value = graph_.values[node.inputs[*input]];
    if (value.source != Value::Source::kKnown) return std::nullopt;
    return recording_.known[value.index].item<double>();
  }

  // (losses * mask).sum() / mask.sum()
  bool is_sum_over_count(const Node& node) const {
    return node.is("div") && node.inputs.size() == 2 && node.arguments.size() == 2 && all_numbers(node) &&
           is_sum(node.inputs[0]) && constant(node, 1).value_or(-1) >= 0;
  }

  // losses.index({mask})
  bool is_selection(ValueId value) const {
    const Node* node = operator_of(value);
    return node != nullptr && (node->is("masked_select") || node->is("index")) &&
           graph_.type(node->inputs.back()).dtype == at::kBool;
  }

  // (input, target, class weights, reduction, ignore_index, ...)
  double count_labels(const Node& node) const {
    const TensorType& input = graph_.type(node.inputs[0]);
    if (at::isFloatingType(graph_.type(node.inputs[1]).dtype)) {
      const int64_t classes = input.sizes[input.sizes.size() == 1 ? 0 : 1];
      return static_cast<double>(input.numel()) / static_cast<double>(classes);
    }
    const at::Tensor target = read_(node.inputs[1]);
    const at::Tensor counts = target.ne(node.arguments[4].toInt());
    const std::optional<int> weights = node.input_for(2);
    if (!weights) return counts.sum().item<double>();
    return read_(node.inputs[*weights]).index_select(0, target.masked_select(counts)).sum().item<double>();
  }

  const Recording& recording_;
  const Graph& graph_;
  Read read_;
};

void add_term(Recording& recording, ValueId value, LossTerm term) {
  if (recording.pool_weights[term.pool] == 0) return;
  term.differentiable &= recording.graph.type(value).requires_grad;
  recording.graph.loss_terms.push_back(value);
  if (term.differentiable) recording.graph.roots.push_back(value);
  recording.terms.push_back(term);
}

}  // namespace

void split_loss(Recording& recording, ValueId loss, std::optional<double> weight, int64_t rows, Read read) {
  const TensorType& type = recording.graph.type(loss);
  if (type.numel() != 1 || !at::isFloatingType(type.dtype)) {
    throw Error(absl::StrCat("the loss is ", type.to_string(),
                             ", not one floating-point number. Return its mean over the microbatch."));
  }
  if (weight) {
    if (!std::isfinite(*weight) || *weight < 0) {
      throw Error(absl::StrCat("StepOutput::weight is ", *weight, ". Give the count that the loss is a mean over."));
    }
    recording.pool_weights = {0, *weight};
    return add_term(recording, loss, {1, 1, true});
  }

  // Latest value first, so that each is taken apart once, with the sum of its coefficients.
  const Splitter splitter(recording, read);
  std::map<std::pair<ValueId, bool>, double> pending{{{loss, true}, 1}};
  std::map<std::pair<ValueId, bool>, double> terms;
  while (!pending.empty()) {
    auto entry = pending.extract(std::prev(pending.end()));
    const auto [value, differentiable] = entry.key();
    const std::vector<Part> parts = splitter.parts(value);
    const Node* node = recording.graph.producer(value);
    const bool flows = !parts.empty() && differentiable && node->grad_mode && recording.graph.type(value).requires_grad;
    for (const Part& part : parts) pending[{part.value, flows}] += entry.mapped() * part.coefficient;
    if (parts.empty()) terms.insert(std::move(entry));
  }

  recording.pool_weights = {static_cast<double>(rows)};
  recording.loss_is_sum =
      terms.size() == 1 && terms.begin()->second == 1 && splitter.is_sum(terms.begin()->first.first);
  for (const auto& [key, coefficient] : terms) {
    const std::optional<double> denominator = splitter.denominator(key.first);
    if (denominator) recording.pool_weights.push_back(*denominator);
    const int pool = denominator ? static_cast<int>(recording.pool_weights.size() - 1) : 0;
    add_term(recording, key.first, {coefficient, pool, key.second});
  }
}

}  // namespace pipewright
