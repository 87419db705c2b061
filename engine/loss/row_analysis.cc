#include "engine/loss/row_analysis.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <bit>
#include <ranges>

#include "engine/loss/backward_habits.h"
#include "ir/operators.h"
#include "tracer/label_count.h"

namespace pipewright {
namespace {

using Facts = RowAnalysis::Facts;
using Totals = RowAnalysis::Totals;

bool is_local(const Facts& facts) { return facts.totals == Totals::kNone && !facts.spread.is_mixed(); }

// Adds what `input` depends on to what `result` does.
void inherit(Facts& result, const Facts& input) {
  if (is_local(input)) return;
  if (is_local(result) || (input.spread.is_mixed() && !result.spread.is_mixed())) result.cause = input.cause;
  result.totals = std::max(result.totals, input.totals);
  if (input.spread.is_mixed()) result.spread = Spread::mixed();
}

bool takes_indices(const Node& node) {
  using enum Movement;
  const Movement movement = node.op->definition->movement;
  return movement == kIndex || movement == kPut || movement == kGather || movement == kScatter;
}

class Analyzer {
 public:
  Analyzer(const Recording& recording, const Comparison* comparison, RowProbe& probe)
      : recording_(recording),
        graph_(recording.graph),
        comparison_(comparison),
        probe_(probe),
        is_needed_(graph_.values.size()),
        is_settled_(graph_.values.size()) {
    result_.values.resize(graph_.values.size());
  }

  RowAnalysis analyze() && {
    std::vector<const Node*> all;
    for (const std::vector<Node>* nodes : {&recording_.derivations, &graph_.nodes}) {
      for (const Node& node : *nodes) all.push_back(&node);
    }
    is_needed_[recording_.loss] = true;
    for (const Node* node : std::views::reverse(all)) {
      if (!is_needed(*node)) continue;
      for (const ValueId input : node->inputs) {
        is_needed_[input] = true;
        const Provenance* provenance = recording_.provenance_of(input);
        for (size_t i = 0; provenance != nullptr && i < provenance->read_from.size(); ++i)
          is_needed_[provenance->read_from[i]] = true;
      }
    }
    // The other nodes may write to buffers, so they are followed too.
    for (const Node* node : all) {
      counts_ = is_needed(*node);
      if (counts_) result_.nodes.push_back(node);
      node->function ? visit_function(*node) : visit_operator(*node);
    }

    // A sum that no count of the batch's divides may have been scaled by one on the way, as a number.
    counts_ = true;
    const Facts& loss = result_.values[recording_.loss];
    const bool is_mean = loss.spread.is_reduced() && loss.spread.combiner.kind == Combiner::Kind::kMean;
    doubt((sums_ > std::ssize(known_totals_) && !is_mean) || loss.totals != Totals::kActivations);
    for (const uint64_t number : numbers_) result_.numbers_digest += Digest().add(number).value();
    return std::move(result_);
  }

 private:
  bool is_needed(const Node& node) const {
    return std::ranges::any_of(node.outputs, [&](ValueId output) { return output != kNoValue && is_needed_[output]; });
  }

  void doubt(bool condition) { result_.is_doubtful |= condition && counts_; }
  Cause cause_at(const Node& node, bool takes_uncut_value = false) const {
    return {node.name(), graph_.anchor(node), takes_uncut_value};
  }

  // A known value starts from its provenance, and its contents settle what that leaves open.
  Facts facts_of(const Node& node, int input) {
    const ValueId value = node.inputs[input];
    const Provenance* provenance = recording_.provenance_of(value);
    Facts& facts = result_.values[value];
    if (provenance == nullptr || is_settled_[value]) return facts;
    const Spread& spread = provenance->spread;
    const Cause cause = provenance->cause != nullptr ? Cause{provenance->cause->name, graph_.anchor(node)}
                                                     : cause_at(node, /*takes_uncut_value=*/true);
    for (const ValueId source : provenance->read_from) {
      const Facts& read = result_.values[source];
      if (!is_local(read) && (read.spread.has_rows() || read.spread.is_mixed()))
        return facts = {Spread::mixed(), Totals::kNone, read.cause};
    }
    const bool is_compared = comparison_ != nullptr && node.op != nullptr && counts_;
    if (is_compared && !comparison_->bears_out(node, input)) {
      is_settled_[value] = true;
      return facts = {Spread::mixed(), Totals::kNone, cause_at(node, /*takes_uncut_value=*/true)};
    }
    if (provenance->total != 0) {
      if (counts_) known_totals_.insert(value);
      return facts = {spread.is_reduced() ? spread : Spread::mixed(), Totals::kKnown, cause};
    }
    facts = {spread, Totals::kNone, cause};
    is_settled_[value] = is_compared && spread.has_rows();
    if (!is_compared || spread.has_rows()) return facts;
    const bool could_show = comparison_->shows_mixing() && !provenance->is_drawn;
    if (spread.is_mixed() && provenance->cause != nullptr && !could_show) return facts;
    // A number is judged by how it grows, and an index by what it picks.
    const bool is_index =
        input > 0 && takes_indices(node) && c10::isIntegralType(graph_.type(value).dtype, /*includeBool=*/false);
    if (is_index) return facts;
    const bool is_number = number_at(recording_, node, node.slots[input].argument).has_value();
    const std::optional<Spread> shown = comparison_->spread_by_contents(node, input);
    if (shown && !(is_number && shown->is_mixed() && changes(comparison_->growth_of(node, node.slots[input].argument))))
      facts.spread = *shown;
    is_settled_[value] = graph_.type(value).numel() > 1 && shown;
    return facts;
  }

  void visit_operator(const Node& node) {
    absl::InlinedVector<Facts, 4> inputs;
    absl::InlinedVector<Spread, 4> spreads;
    for (int i = 0; i < std::ssize(node.inputs); ++i) spreads.push_back(inputs.emplace_back(facts_of(node, i)).spread);
    const bool has_rows = std::ranges::any_of(spreads, &Spread::has_rows);
    const bool is_routed =
        std::ranges::any_of(spreads, [](const Spread& s) { return s.order == Spread::Order::kRouted && s.has_rows(); });

    Facts common;
    for (size_t i = 0; i < inputs.size(); ++i) {
      // A count may only say where something starts: each group of routed rows, or a range along another axis.
      const bool is_integer = !at::isFloatingType(graph_.type(node.inputs[i]).dtype);
      const bool is_position = (is_routed && node.op->definition->axes == nullptr) ||
                               std::ranges::count(node.op->host_arguments, node.slots[i].argument) > 0;
      if (is_integer && is_position && !spreads[i].has_rows()) continue;
      inherit(common, inputs[i]);
      // With other totals, a mask would select another number of elements than were recorded, and labels or their
      // weights would give a mean another count.
      const bool counts_terms =
          (is_integer && node.op->reads != OperatorInfo::Reads::kNothing) || (i > 0 && is_mean_over_labels(node));
      if (counts_terms && !is_local(inputs[i])) common.spread = Spread::mixed();
    }
    const std::vector<RowAnalysis::Number> numbers = numbers_of(node, common);
    const auto is_matrix = [&](ValueId input) { return is_weight_matrix(recording_, result_, input); };
    common.has_late_number = (!numbers.empty() || std::ranges::any_of(inputs, &Facts::has_late_number)) &&
                             std::ranges::none_of(node.inputs, is_matrix);

    const auto contents = [&](int input) {
      const Provenance* provenance = recording_.provenance_of(node.inputs[input]);
      const bool is_fixed = provenance != nullptr && !provenance->is_drawn && provenance->total == 0;
      return is_fixed ? recording_.contents_of(node.inputs[input]) : at::Tensor();
    };
    RowAnswer answer = follow_rows({graph_, node, spreads, recording_.rows, contents});
    if (answer.is_assumed && counts_ && node.outputs[0] != kNoValue && answer.outputs[0].is_even() &&
        probe_.mixes_rows(recording_, node, spreads, answer.outputs[0])) {
      std::ranges::fill(answer.outputs, Spread::mixed());
    }
    doubt(answer.is_doubtful || (has_rows && recording_.rows == 1 && may_hide_rows(node, spreads, answer)));
    if (counts_ && has_rows) note_mean(node, spreads[0], answer.outputs[0]);

    bool is_tail = !is_local(common);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i] == kNoValue) continue;
      const Spread& spread =
          set_output(node, node.outputs[i], settle(node, node.outputs[i], answer.outputs[i]), common).spread;
      is_tail |= spread.is_mixed() || spread.combiner.needs_inputs();
    }
    if (!is_tail || !counts_) return;
    add_to_tail(node);
    std::ranges::copy(numbers, std::back_inserter(result_.numbers));
    const auto is_constant = [&](ValueId input) {
      return recording_.provenance_of(input) != nullptr && result_.values[input].totals == Totals::kNone;
    };
    const bool is_arithmetic = !numbers.empty() || std::ranges::any_of(node.inputs, is_constant);
    doubt(has_rows || is_arithmetic || common.spread.is_mixed());
  }

  // Returns the node's numbers. One that grows with the batch is a known total.
  std::vector<RowAnalysis::Number> numbers_of(const Node& node, Facts& common) {
    std::vector<RowAnalysis::Number> numbers;
    for (int argument = 0; counts_ && argument < std::ssize(node.arguments); ++argument) {
      const std::optional<double> value = number_at(recording_, node, argument);
      if (!value) continue;
      const auto is_real = [&](ValueId other) { return at::isFloatingType(graph_.type(other).dtype); };
      if (is_local(common) && !is_real(node.outputs.back()) && !is_real(node.inputs[0])) continue;
      Growth growth = comparison_ != nullptr ? comparison_->growth_of(node, argument) : Growth::kUnknown;
      if (!changes(growth) && is_read_total(*value)) growth = Growth::kOther;
      doubt(node.is("div") && node.arguments[argument].isInt() && *value == static_cast<double>(recording_.rows));
      numbers.push_back({&node, argument, *value, growth});
      if (!node.input_for(argument)) numbers_.insert(std::bit_cast<uint64_t>(*value));
      if (changes(growth)) inherit(common, {{}, Totals::kKnown, cause_at(node, /*takes_uncut_value=*/true)});
    }
    return numbers;
  }

  bool is_read_total(double number) const {
    const auto found = std::isnan(number) ? recording_.read_numbers.end() : recording_.read_numbers.find(number);
    return found != recording_.read_numbers.end() &&
           (found->second == kNoValue || !is_local(result_.values[found->second]));
  }

  // With one row, a value for that row looks like a constant, and an operator cannot be tried on two.
  bool may_hide_rows(const Node& node, std::span<const Spread> spreads, const RowAnswer& answer) const {
    const bool is_loss = node.op->handle.schema().argumentIndexWithName("reduction").has_value();
    for (size_t i = 0; i < spreads.size(); ++i) {
      const at::DimVector& sizes = graph_.type(node.inputs[i]).sizes;
      if (answer.is_assumed && spreads[i].has_rows() && (sizes.size() < 3 || spreads[i].axis > 0)) return true;
      const bool is_constant = spreads[i].is_same() && recording_.provenance_of(node.inputs[i]) != nullptr;
      if (is_constant && !takes_indices(node) &&
          ((is_loss && i == 1) || (!sizes.empty() && c10::multiply_integers(sizes) == 1)))
        return true;
    }
    return false;
  }

  // Finds rows that the rules have lost, or that a value has only by its shape.
  Spread settle(const Node& node, ValueId output, const Spread& spread) const {
    const bool fills_table = spread.is_lost() && takes_indices(node) &&
                             result_.values[node.inputs[0]].spread.is_same() &&
                             graph_.type(output).sizes == graph_.type(node.inputs[0]).sizes;
    if (comparison_ != nullptr && (spread.is_same() || spread.has_rows())) {
      const std::optional<Spread> shown = comparison_->spread_by_size(output);
      if (shown && shown->axis != spread.axis) return *shown;
      if (fills_table && comparison_->has_one_shape(output)) return sums_into_zeros(node);
    }
    return fills_table ? spread : spread.or_leading(graph_.type(output), recording_.rows);
  }

  Spread sums_into_zeros(const Node& node) const {
    const c10::IValue* accumulates = OperatorView{graph_, node}.argument_named("accumulate");
    const bool adds =
        node.op->builtin.find("_add") != std::string::npos || (accumulates != nullptr && accumulates->toBool());
    const at::Tensor table = recording_.contents_of(node.inputs[0]);
    return adds && table.defined() && !table.any().item<bool>() ? Spread{Spread::Kind::kReduced, 0} : Spread::mixed();
  }

  const Facts& set_output(const Node& node, ValueId output, const Spread& spread, Facts facts) {
    if (is_local(facts)) facts.cause = cause_at(node);
    const bool feeds_back = facts.totals == Totals::kActivations && !spread.is_same();
    if (!facts.spread.is_mixed()) facts.spread = feeds_back ? Spread::mixed() : spread;
    if (facts.spread.is_reduced()) {
      facts.totals = Totals::kActivations;
      note_reduction(facts.spread, output);
      // A number that scales the logits of a mean cross-entropy is a temperature, and no count.
      doubt(facts.has_late_number && !is_mean_over_labels(node));
    }
    doubt(facts.spread.is_mixed());
    is_settled_[output] = true;
    return result_.values[output] = facts;
  }

  void note_mean(const Node& node, const Spread& input, const Spread& result) {
    const bool is_over_rows =
        result.is_reduced() && result.combiner.kind == Combiner::Kind::kMean && result.order == Spread::Order::kEven;
    if (!input.is_even() || !(is_over_rows || (node.is("mean") && result.is_even()))) return;
    const int64_t results = graph_.type(node.result()).numel() * (is_over_rows ? recording_.rows : 1);
    result_.means.push_back({cause_at(node), graph_.type(node.inputs[0]).numel() / std::max<int64_t>(results, 1)});
  }

  void note_reduction(const Spread& spread, ValueId value) {
    if (!counts_) return;
    doubt(spread.axis == Spread::kLost);
    sums_ += spread.combiner.kind != Combiner::Kind::kMean ? 1 : 0;
    result_.outline.add(spread.combiner.kind)
        .add(spread.order == Spread::Order::kEven)
        .add_all(graph_.type(value).sizes);
  }

  void add_to_tail(const Node& node) {
    result_.tail.insert(&node);
    result_.outline.add(node.name());
  }

  // The function's forward has been followed already, so only its backward can add anything.
  void visit_function(const Node& node) {
    const std::span<const ValueId> inputs = node.function->differentiable_inputs(node);
    const std::vector<InputGradient> gradients = input_gradients_of(recording_, *node.function);
    const auto is_share = [&](ValueId value) {
      return result_.values[value].spread.is_reduced() && !result_.tail.contains(graph_.producer(value));
    };
    const size_t outputs = node.outputs.size();
    const bool reduces = std::ranges::any_of(std::span(node.inputs).first(outputs), is_share);

    Facts common;
    std::vector<RowAnalysis::Injection> injections;
    for (int i = 0; i < std::ssize(node.inputs); ++i) {
      const Facts facts = facts_of(node, i);
      const auto position = static_cast<int>(i - std::ssize(node.outputs));
      const bool is_differentiable = position >= 0 && position < std::ssize(inputs);
      if (is_differentiable && gradients[position].is_known && !facts.spread.has_rows()) {
        injections.push_back({&node, position});
      } else if (is_differentiable || (position < 0 ? !is_share(node.inputs[i]) : !reduces)) {
        inherit(common, facts);
      }
    }
    if (is_local(common) && !keeps_rows_apart(node, gradients, reduces))
      common = {Spread::mixed(), Totals::kNone, cause_at(node)};
    const auto has_rows = [&](ValueId value) { return result_.values[value].spread.has_rows(); };
    if (!is_local(common) && std::ranges::any_of(inputs, has_rows)) common.spread = Spread::mixed();

    for (size_t i = 0; i < outputs; ++i) {
      Facts facts = result_.values[node.inputs[i]];
      if (!is_local(common) && facts.spread.is_reduced()) facts.spread = {};
      if (!is_local(common) && facts.spread.has_rows()) facts = {Spread::mixed(), facts.totals, common.cause};
      inherit(facts, common);
      doubt(facts.spread.is_mixed());
      result_.values[node.outputs[i]] = facts;
    }
    if (!counts_) return;
    doubt(!injections.empty() || !is_local(common));
    if (!is_local(common)) return add_to_tail(node);
    std::ranges::copy(injections, std::back_inserter(result_.injections));
  }

  bool keeps_rows_apart(const Node& node, std::span<const InputGradient> gradients, bool reduces) {
    const RecordedFunction& function = *node.function;
    const bool counts = std::exchange(counts_, false);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const Spread& spread = result_.values[node.inputs[i]].spread;
      if (spread.has_rows()) result_.values[function.output_gradients[i]].spread = spread;
    }
    const Comparison* comparison = std::exchange(comparison_, nullptr);
    for (const Node& step : function.backward) visit_operator(step);
    comparison_ = comparison;
    counts_ = counts;

    for (size_t i = 0; i < gradients.size(); ++i) {
      const bool has_rows = result_.values[function.differentiable_inputs(node)[i]].spread.has_rows();
      if (has_rows && !reduces && !is_local(result_.values[function.input_gradients[i]])) return false;
      if (gradients[i].scales || (gradients[i].is_known && !has_rows)) continue;
      // Each microbatch would add the constant to a parameter's gradient again.
      if (!has_rows || (comparison_ != nullptr && !comparison_->has_one_backward(node))) return false;
      doubt(true);
      result_.gradients_scale &= !counts_;
    }
    return true;
  }

  const Recording& recording_;
  const Graph& graph_;
  const Comparison* comparison_;
  RowProbe& probe_;
  RowAnalysis result_;
  // These two are indexed by value.
  std::vector<bool> is_needed_;
  std::vector<bool> is_settled_;
  bool counts_ = true;  // The loss depends on the node that is being visited.
  int sums_ = 0;
  absl::flat_hash_set<ValueId> known_totals_;
  absl::flat_hash_set<uint64_t> numbers_;
};

}  // namespace

bool is_weight_matrix(const Recording& recording, const RowAnalysis& analysis, ValueId value) {
  const Facts& facts = analysis.values[value];
  return facts.spread.is_same() && facts.totals == Totals::kNone && recording.provenance_of(value) == nullptr &&
         std::ranges::count_if(recording.graph.type(value).sizes, [](int64_t size) { return size > 1; }) > 1;
}

RowAnalysis analyze_rows(const Recording& recording, const Comparison* comparison, RowProbe& probe) {
  return Analyzer(recording, comparison, probe).analyze();
}

}  // namespace pipewright
