#include "engine/loss/numbers.h"

#include <ATen/ATen.h>
#include <absl/strings/match.h>

#include <algorithm>
#include <cmath>

#include "ir/axis_rules.h"

namespace pipewright {
namespace {

using Number = proto::LossPart::Number;
using Totals = RowAnalysis::Totals;

bool is_sum(const Spread& spread) { return spread.is_reduced() && spread.combiner == Combiner(); }

// Adds the numbers of terms that a sum may be said to have: its elements, the labels that count, and what a known mask
// keeps. The walk goes back through pointwise operators and views.
void add_term_counts(const Recording& recording, ValueId sum, std::vector<double>& counts) {
  constexpr size_t kMostValues = 32;
  const Graph& graph = recording.graph;
  std::vector<ValueId> values{sum};
  for (size_t i = 0; i < std::min(values.size(), kMostValues); ++i) {
    const Node* node = graph.producer(values[i]);
    const Provenance* provenance = recording.provenance_of(values[i]);
    if (const auto labels = recording.label_counts.find(values[i]); labels != recording.label_counts.end()) {
      counts.push_back(labels->second);
    } else if (provenance != nullptr && provenance->spread.has_rows()) {
      counts.push_back(recording.contents_of(values[i]).to_dense().count_nonzero().item<double>());
    } else if (node != nullptr && (i == 0 || node->is_view ||
                                   (node->op != nullptr && node->op->definition->axes == axis_rules::pointwise_axes))) {
      values.insert(values.end(), node->inputs.begin(), node->inputs.end());
      if (i == 0)
        counts.push_back(static_cast<double>(graph.type(node->inputs[0]).numel()) /
                         std::max(graph.type(sum).numel(), int64_t{1}));
    }
  }
}

bool is_among(double number, std::span<const double> counts) {
  return std::ranges::any_of(counts, [&](double count) { return std::abs(number - count) <= 1e-4 * count; });
}

// A factor such as 0.5 or 0.01 was typed, even if the batch happens to have 2 or 100 terms.
bool looks_typed(double factor) { return std::abs(factor * 1000 - std::round(factor * 1000)) < 1e-4; }

}  // namespace

JudgedNumbers judge_numbers(const Recording& recording, const RowAnalysis& analysis,
                            std::span<const Node* const> nodes) {
  JudgedNumbers judged;
  if (analysis.numbers.empty()) return judged;
  std::vector<double> counts;
  // These values are sums that no count has divided yet.
  absl::flat_hash_set<ValueId> undivided;
  bool has_count = false;
  for (const Node* node : nodes) {
    for (const ValueId input : node->inputs) {
      has_count |= analysis.values[input].totals == Totals::kKnown;
      const bool is_new =
          analysis.values[input].totals == Totals::kActivations && is_sum(analysis.values[input].spread);
      if (is_new && undivided.insert(input).second) add_term_counts(recording, input, counts);
    }
  }
  has_count |= std::ranges::any_of(analysis.numbers, changes, &RowAnalysis::Number::growth);

  for (const Node* node : nodes) {
    bool is_undivided = std::ranges::any_of(node->inputs, [&](ValueId input) { return undivided.contains(input); }) &&
                        std::ranges::none_of(node->inputs, [&](ValueId input) {
                          return analysis.values[input].totals == Totals::kKnown;
                        });
    for (const auto& [user, argument, value, growth] : analysis.numbers) {
      if (user != node) continue;
      const bool divides = is_undivided && argument == 1 && absl::StrContains(node->op->builtin, "div");
      const bool multiplies = is_undivided && node->op->builtin.starts_with("mul");
      // Where no comparison has shown whether a number is the number of rows, it is if it equals that.
      const auto is_count = [&](double number) {
        return is_among(number, counts) ||
               (growth == Growth::kUnknown && number == static_cast<double>(recording.rows));
      };
      // A count that the program raises to 1 does not add up over pieces that have none.
      const bool is_raised_zero = divides && value == 1 && is_among(0, counts) && is_among(0, recording.known_sums);
      Number::Role role = Number::CONSTANT;
      if (growth == Growth::kAdds ||
          (growth == Growth::kOther && (is_count(value) || is_among(value, recording.known_sums)))) {
        role = Number::ADDS;
      } else if (growth == Growth::kReciprocalAdds) {
        role = Number::RECIPROCAL_ADDS;
      } else if (growth == Growth::kOther) {
        judged.unexplained = {node->name(), recording.graph.anchor(*node), /*takes_uncut_value=*/true};
      } else if (is_raised_zero || (divides && is_count(value))) {
        role = Number::COUNT;
      } else if (multiplies && is_count(1 / value) && !looks_typed(value)) {
        role = Number::RECIPROCAL_OF_COUNT;
      } else if (divides && !has_count) {
        role = Number::DIVISOR;
      }
      if (divides && !judged.first_count && (role == Number::ADDS || role == Number::COUNT)) judged.first_count = value;
      is_undivided &= role == Number::CONSTANT || role == Number::DIVISOR;
      judged.sites.push_back({node->outputs.back(), argument});
      const bool is_fixed =
          growth == Growth::kNone && !(role == Number::COUNT && is_among(value, recording.known_sums));
      judged.shares.push_back({is_raised_zero && role == Number::COUNT ? 0 : value, role, is_fixed});
    }
    if (is_undivided) undivided.insert(node->outputs.begin(), node->outputs.end());
  }
  return judged;
}

}  // namespace pipewright
