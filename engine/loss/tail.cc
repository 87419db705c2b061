#include "engine/loss/tail.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <ranges>

#include "engine/loss/numbers.h"
#include "engine/loss/tail_nodes.h"
#include "engine/loss/terms.h"
#include "ir/operators.h"
#include "passes/liveness.h"

namespace pipewright {
namespace {

using Values = TailNodes::Values;

bool is_mean(const Spread& spread) { return spread.is_same() || spread.combiner.kind == Combiner::Kind::kMean; }

bool is_linear(const Recording& recording, const Node& node) {
  if (node.op == nullptr || node.draw) return false;
  const Graph& graph = recording.graph;
  int variables = 0;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (recording.provenance_of(node.inputs[i]) != nullptr) continue;
    if (!at::isFloatingType(graph.type(node.inputs[i]).dtype)) return false;
    variables += node.op->definition->linearity == Linearity::kInFirst && i > 0 ? 2 : 1;
  }
  const c10::IValue* rounding = OperatorView{graph, node}.argument_named("rounding_mode");
  if (!at::isFloatingType(graph.type(node.result()).dtype) || (rounding != nullptr && !rounding->isNone()))
    return false;
  const Linearity linearity = node.is_view ? Linearity::kInAll : node.op->definition->linearity;
  return linearity == Linearity::kInAll || (linearity != Linearity::kNone && variables == 1);
}

class Cutter {
 public:
  Cutter(const Recording& recording, const RowAnalysis& analysis, std::span<Recording* const> microbatches)
      : recording_(recording),
        graph_(recording.graph),
        analysis_(analysis),
        microbatches_(microbatches),
        selection_(recording, analysis, /*is_whole=*/microbatches.size() == 1) {
    for (const Recording* microbatch : microbatches) {
      alignments_.emplace_back(recording, *microbatch);
      tail_.part.rows += microbatch->rows;
    }
    for (const Node* node : selection_.nodes) made_.insert(node->outputs.begin(), node->outputs.end());
  }

  std::variant<Tail, Cause> cut() && {
    if (std::optional<Cause> cause = find_layer(recording_, analysis_, selection_)) return *cause;
    const JudgedNumbers numbers = judge_numbers(recording_, analysis_, selection_.nodes);
    tail_.mixing = selection_.mixing ? selection_.mixing : numbers.unexplained;
    tail_.injections = selection_.injections;
    if (!find_pools() || !find_known_totals()) return tail_.mixing.value_or(analysis_.values[recording_.loss].cause);
    if (!tail_.mixing) std::tie(tail_.numbers, tail_.part.numbers) = std::pair(numbers.sites, numbers.shares);
    copy_nodes();
    give_terms();
    find_totals();
    describe(numbers.first_count);
    return std::move(tail_);
  }

 private:
  const Spread& spread_of(ValueId value) const { return analysis_.values[value].spread; }
  bool is_known(ValueId value) const { return recording_.provenance_of(value) != nullptr; }

  bool find_pools() {
    for (const ValueId value : selection_.wanted) {
      if (made_.contains(value) || is_known(value)) continue;
      const Spread& spread = spread_of(value);
      std::vector<ValueId>& terms = terms_.emplace_back();
      for (const Alignment& alignment : alignments_) terms.push_back(alignment.find(value));
      if (std::ranges::count(terms, kNoValue) > 0 && !have_all_items(value, terms)) return false;
      if (!sizes_fit(value, terms)) return false;
      // The one microbatch of a batch needs no joining.
      tail_.pools.push_back({value, spread.has_rows() && microbatches_.size() == 1 ? Spread() : spread});
    }
    return true;
  }

  // The terms' sizes must add up to the value's along its rows, and equal them along every other axis.
  bool sizes_fit(ValueId value, std::span<const ValueId> terms) const {
    const at::DimVector& whole = graph_.type(value).sizes;
    const int axis = spread_of(value).has_rows() ? spread_of(value).axis : Spread::kLost;
    int64_t joined = 0;
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i] == kNoValue) continue;
      at::DimVector sizes = microbatches_[i]->graph.type(terms[i]).sizes;
      if (sizes.size() != whole.size()) return false;
      if (axis != Spread::kLost) joined += std::exchange(sizes[axis], whole[axis]);
      if (sizes != whole) return false;
    }
    return axis == Spread::kLost || joined == whole[axis];
  }

  // A program may skip a mean over labels or a selection in a microbatch that has none. The others then have all.
  bool have_all_items(ValueId value, std::span<const ValueId> terms) const {
    const Spread& spread = spread_of(value);
    if (!spread.is_reduced() || !is_mean(spread) || spread.order == Spread::Order::kEven) return false;
    double items = 0;
    for (size_t i = 0; i < terms.size(); ++i)
      items += terms[i] == kNoValue ? 0 : weight_of(*microbatches_[i], terms[i], spread);
    return std::abs(items - weight_of(recording_, value, spread)) <= 1e-6 * items;
  }

  // A known total comes from the microbatches, since it may count their random draws. Any other draw in the tail would
  // be another than the body's.
  bool find_known_totals() {
    Values seen;
    for (const Node* node : selection_.nodes) {
      for (size_t i = 0; i < node->inputs.size(); ++i) {
        const Provenance* provenance = recording_.provenance_of(node->inputs[i]);
        if (provenance == nullptr || made_.contains(node->inputs[i]) || !seen.insert(node->inputs[i]).second) continue;
        const bool is_total = provenance->spread.is_reduced() && !tail_.mixing;
        if (is_total ? !add_known_total(*node, i) : provenance->is_drawn && body_has_other_draws()) return false;
      }
    }
    return true;
  }

  bool add_known_total(const Node& user, size_t input) {
    const ValueId value = user.inputs[input];
    std::vector<Portion> shares;
    double terms = 0;
    for (const Alignment& alignment : alignments_) {
      const Node* other = alignment.find(user);
      const Provenance* provenance = other == nullptr ? nullptr : alignment.to().provenance_of(other->inputs[input]);
      if (provenance == nullptr || alignment.to().graph.type(other->inputs[input]).sizes != graph_.type(value).sizes)
        return false;
      shares.push_back({alignment.to().contents_of(other->inputs[input]), provenance->terms});
      terms += provenance->terms;
    }
    const Spread& spread = recording_.provenance_of(value)->spread;
    tail_.known_totals.push_back({value, spread});
    tail_.part.known_totals.push_back({combine(spread, shares, shares.front().value.options()), terms});
    return true;
  }

  bool body_has_other_draws() const {
    const auto is_drawn = [&](ValueId input) { return is_known(input) && recording_.provenance_of(input)->is_drawn; };
    return microbatches_.size() > 1 && std::ranges::any_of(analysis_.nodes, [&](const Node* node) {
             return !analysis_.tail.contains(node) && std::ranges::any_of(node->inputs, is_drawn);
           });
  }

  void copy_nodes() {
    Values for_inner;
    std::vector<const Node*> inner;
    std::vector<const Node*> outer;
    Recording& copy = tail_.recording;
    for (const Node* node : std::views::reverse(selection_.nodes)) {
      const bool has_rows =
          std::ranges::any_of(node->inputs, [&](ValueId input) { return spread_of(input).has_rows(); });
      if (is_known(node->result())) {
        if (!tail_.mixing) copy.derivations.insert(copy.derivations.begin(), *node);
      } else if (tail_.mixing || has_rows || makes_any(*node, for_inner)) {
        inner.push_back(node);
        for_inner.insert(node->inputs.begin(), node->inputs.end());
      } else {
        outer.push_back(node);
      }
    }
    copy.random = recording_.random;
    copy.provenance = recording_.provenance;
    copy.known.resize(recording_.known.size());
    for (const ValueId value : selection_.wanted) {
      if (is_known(value)) copy.known[graph_.values[value].index] = recording_.contents_of(value);
    }
    copy.loss = recording_.loss;
    copy.graph.values = graph_.values;
    for (Value& value : copy.graph.values) {
      if (value.source == Value::Source::kNode) value.index = kNoNode;
    }
    for (const std::vector<const Node*>* nodes : {&inner, &outer}) {
      for (const Node* node : std::views::reverse(*nodes)) copy.builder().append(*node);
    }
    tail_.inner_nodes = inner.size();
    copy.graph.roots = {copy.loss};
    for (const Tail::Injection& injection : tail_.injections) copy.graph.roots.push_back(injection.value);
    mark_gradients(copy.graph);
  }

  void give_terms() {
    pool_weights_.resize(tail_.pools.size());
    for (size_t i = 0; i < microbatches_.size(); ++i) {
      Recording& microbatch = *microbatches_[i];
      std::vector<double> weights;
      for (size_t pool = 0; pool < tail_.pools.size(); ++pool)
        pool_weights_[pool] += weights.emplace_back(
            terms_[pool][i] == kNoValue ? 0 : weight_of(microbatch, terms_[pool][i], tail_.pools[pool].spread));
      begin_terms(microbatch, std::move(weights));
      for (int pool = 0; pool < std::ssize(tail_.pools); ++pool)
        add_term(microbatch, terms_[pool][i], {1, pool, has_gradient(tail_.pools[pool].value)});
    }
  }

  bool has_gradient(ValueId value) const { return tail_.recording.graph.values[value].has_gradient; }

  void find_totals() {
    const Graph& graph = tail_.recording.graph;
    Values wanted(graph.roots.begin(), tail_.mixing ? graph.roots.begin() + 1 : graph.roots.end());
    const std::span<const Node> outer = std::span(graph.nodes).subspan(tail_.inner_nodes);
    for (const Node& node : outer) wanted.insert(node.inputs.begin(), node.inputs.end());
    for (const Node& node : outer) {
      for (const ValueId output : node.outputs) wanted.erase(output);
    }
    for (const ValueId value : wanted) {
      if (is_known(value) && !tail_.mixing) continue;
      const Spread spread = spread_of(value).is_reduced() && !tail_.mixing ? spread_of(value) : Spread();
      const auto pool = std::ranges::find(tail_.pools, value, &Tail::Input::value);
      const double weight = spread.is_same()            ? static_cast<double>(tail_.part.rows)
                            : pool != tail_.pools.end() ? pool_weights_[pool - tail_.pools.begin()]
                                                        : weight_of(recording_, value, spread);
      tail_.totals.push_back({value, spread});
      tail_.part.totals.push_back({{}, weight});
    }
  }

  void describe(std::optional<double> first_count) {
    const Graph& graph = tail_.recording.graph;
    const auto is_sum = [](const Tail::Input& input) { return input.spread.combiner.is_linear(); };
    tail_.is_linear = std::ranges::all_of(tail_.pools, is_sum) && std::ranges::all_of(tail_.totals, is_sum) &&
                      std::ranges::all_of(graph.nodes, [&](const Node& node) { return is_linear(recording_, node); });

    // Sums are divided by nothing, and means by the rows or by a count of their own.
    absl::flat_hash_set<int64_t> divisors;
    int64_t trained = 0;
    std::optional<double> items;
    for (size_t i = 0; i < tail_.totals.size(); ++i) {
      const auto& [value, spread] = tail_.totals[i];
      const bool is_counted = is_mean(spread) && spread.order != Spread::Order::kEven;
      if (is_counted && !items) items = tail_.part.totals[i].weight;
      if (!has_gradient(value)) continue;
      divisors.insert(is_counted ? value : is_mean(spread) ? -1 : -2);
      trained += graph.type(value).numel();
    }
    const bool is_fixed =
        tail_.known_totals.empty() && std::ranges::all_of(tail_.part.numbers, [](const NumberShare& n) {
          return n.role == proto::LossPart::Number::CONSTANT;
        });
    tail_.scales_alike =
        tail_.is_linear && tail_.inner_nodes == 0 && (trained <= 1 || (is_fixed && divisors.size() == 1));
    for (size_t i = 0; tail_.is_linear && !first_count && i < tail_.known_totals.size(); ++i) {
      const at::Tensor& total = tail_.part.known_totals[i].value;
      if (total.numel() == 1 && tail_.known_totals[i].spread.combiner == Combiner() && !total.is_complex())
        first_count = total.item<double>();
    }
    tail_.part.items = items.value_or(first_count.value_or(static_cast<double>(tail_.part.rows)));

    Digest form = Digest().add(tail_.mixing.has_value()).add(tail_.numbers.size());
    for (const Node& node : std::span(graph.nodes).subspan(tail_.inner_nodes)) form.add(node.name());
    for (const std::vector<Tail::Input>* inputs : {&tail_.totals, &tail_.known_totals}) {
      for (const auto& [value, spread] : *inputs)
        form.add(is_mean(spread) ? Combiner::Kind::kMean : spread.combiner.kind).add_all(graph.type(value).sizes);
      form.add(inputs->size());
    }
    tail_.part.form = form.value();
  }

  const Recording& recording_;
  const Graph& graph_;
  const RowAnalysis& analysis_;
  std::span<Recording* const> microbatches_;
  TailNodes selection_;
  Values made_;
  std::vector<Alignment> alignments_;        // The vector is indexed by microbatch.
  std::vector<std::vector<ValueId>> terms_;  // This is indexed by pool, and then by microbatch.
  std::vector<double> pool_weights_;
  Tail tail_;
};

}  // namespace

int64_t Tail::bytes() const {
  const Graph& graph = recording.graph;
  int64_t sum = 0;
  for (const Input& pool : pools) sum += 2 * graph.type(pool.value).bytes();
  for (const Node& node : graph.nodes) sum += node.is_view ? 0 : graph.type(node.result()).bytes();
  return 2 * sum;
}

double weight_of(const Recording& recording, ValueId value, const Spread& spread) {
  if (spread.is_same()) return static_cast<double>(recording.rows);
  if (!spread.is_reduced() || !is_mean(spread)) return 1;
  const Node* node = recording.graph.producer(value);
  while (node->function) {
    value = node->inputs[std::ranges::find(node->outputs, value) - node->outputs.begin()];
    node = recording.graph.producer(value);
  }
  const auto labels = recording.label_counts.find(value);
  return labels != recording.label_counts.end() ? labels->second
                                                : terms_reduced(recording.graph, *node, spread, recording.rows);
}

std::variant<Tail, Cause> cut_tail(const Recording& recording, const RowAnalysis& analysis,
                                   std::span<Recording* const> microbatches) {
  return Cutter(recording, analysis, microbatches).cut();
}

}  // namespace pipewright
