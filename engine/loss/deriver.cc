#include "engine/loss/deriver.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <ranges>

#include "engine/loss/differences.h"
#include "engine/loss/lowering.h"
#include "engine/loss/microbatch_terms.h"
#include "engine/loss/tail_nodes.h"
#include "engine/loss/terms.h"

namespace pipewright {
namespace {

// Returns whether two microbatches that look alike have other constants. Those then come from the batch by some way
// that the recorder did not see, such as a list.
bool have_other_constants(const Recording& a, const Recording& b) {
  if (a.graph.structure.value() != b.graph.structure.value()) return false;
  for (size_t i = 0; i < a.known.size(); ++i) {
    const Provenance& provenance = a.provenance[i];
    const bool is_constant = provenance.spread.is_same() && provenance.total == 0 && !provenance.is_drawn;
    if (is_constant && !a.known[i].is_same(b.known[i])) return true;
  }
  return false;
}

BufferWrite kind_of_write(const Graph& graph, const RowAnalysis& analysis, ValueId contents) {
  const RowAnalysis::Facts& facts = analysis.values[contents];
  if (facts.spread.is_same() && facts.totals == RowAnalysis::Totals::kNone) return BufferWrite::kPerCall;
  const Node& node = *graph.producer(contents);
  const bool adds = node.is("add_") && node.inputs.size() == 2 && graph.producer(node.inputs[0]) == nullptr;
  const Spread added = adds ? analysis.values[node.inputs[1]].spread : Spread();
  return added.is_reduced() && added.combiner == Combiner() ? BufferWrite::kAdds : BufferWrite::kOther;
}

// The tail now gives the injected gradients, so the functions must not. The input stays, for the backward may read it.
void remove_injections(Recording& microbatch, const Alignment& alignment, const RowAnalysis& analysis) {
  for (const auto& [function, input] : std::views::reverse(analysis.injections)) {
    const Node* found = alignment.find(*function);
    if (found == nullptr) continue;
    Node node = *found;
    auto rest = std::make_shared<RecordedFunction>(*node.function);
    rest->input_gradients.erase(rest->input_gradients.begin() + input);
    auto* const place = node.inputs.begin() + std::ssize(node.outputs) + input;
    std::rotate(place, place + 1, node.inputs.end());
    node.function = std::move(rest);
    microbatch.graph.structure.add(node.outputs.front()).add(input);
    microbatch.builder().replace(static_cast<int>(found - microbatch.graph.nodes.data()), std::move(node));
  }
}

bool weigh_microbatches(std::span<Recording* const> microbatches) {
  bool is_sum = false;
  for (Recording* microbatch : microbatches) is_sum |= microbatch->loss != kNoValue && weigh_microbatch(*microbatch);
  return is_sum;
}

}  // namespace

DerivedLoss LossDeriver::derive(std::span<Recording* const> microbatches, const LossRequest& request) {
  DerivedLoss loss;
  if (std::ranges::any_of(microbatches, [](const Recording* one) { return one->loss == kNoValue; })) {
    weigh_microbatches(microbatches);
    return loss;
  }

  const Recording& front = *microbatches.front();
  const Verdict first = verdict_on(front);
  bool is_doubtful = false;
  bool is_mean = true;
  bool mixes_inside = false;
  std::optional<Cause> uneven_mean;
  std::map<int, BufferWrite> writes;
  for (const Recording* microbatch : microbatches) {
    const Verdict own = microbatch == &front ? first : verdict_on(*microbatch);
    is_mean &= own.mean && first.mean &&
               (own.mean->order == Spread::Order::kEven) == (first.mean->order == Spread::Order::kEven);
    is_doubtful |= own.is_doubtful || own.numbers_digest != first.numbers_digest ||
                   have_other_constants(front, *microbatch) || (!is_mean && own.outline != first.outline);
    mixes_inside |= own.mixes_inside;
    for (size_t i = 0; !uneven_mean && own.means.size() == first.means.size() && i < own.means.size(); ++i) {
      if (own.means[i].terms != first.means[i].terms) uneven_mean = own.means[i].place;
    }
    // A hook must see the gradients at their final scale.
    loss.gradients_scale &= own.gradients_scale && microbatch->hooks.empty();
    for (const auto* kinds : {&own.writes, &microbatch->known_writes}) {
      for (const auto& [buffer, kind] : *kinds) writes[buffer] = std::max(writes[buffer], kind);
    }
  }
  if (first.shared_hook) warn_of_shared_hook(*first.shared_hook, request, loss.warnings);
  const bool is_cut = microbatches.size() > 1;
  const bool has_parts = request.has_replicas || request.accumulates;
  const bool has_weight =
      std::ranges::any_of(microbatches, [](const Recording* one) { return one->weight.has_value(); });
  const bool has_norm = front.first_batch_norm || front.first_synchronized_norm;
  loss.depends_on_microbatches =
      mixes_inside || has_norm || ((request.is_by_microbatch || has_weight) && !is_mean) ||
      std::ranges::any_of(writes, [](const auto& entry) { return entry.second != BufferWrite::kAdds; });
  if (uneven_mean && !request.is_by_microbatch && !has_weight)
    warn_of_uneven_mean(*uneven_mean, request, loss.warnings);
  // Batch norm has a warning of its own, which covers its buffers.
  if (!has_norm) warn_of_buffers(writes, is_cut || request.accumulates, request, loss.warnings);

  if (request.is_by_microbatch || has_weight || (!is_cut && !has_parts)) {
    // A weight says how the losses count, and not that the rows may mix.
    const Recording* whole =
        !request.is_by_microbatch && is_cut && mixes_inside ? record_again(microbatches, request) : nullptr;
    if (whole != nullptr) {
      const Comparison comparison(*whole, *whole, microbatches);
      if (const auto cause = find_mixing_inside(*whole, analyze_rows(*whole, &comparison, probe_)))
        warn_of_separate_microbatches(*cause, request, loss.warnings);
    }
    loss.is_averaged_sum = weigh_microbatches(microbatches);
  } else if (is_mean && !is_doubtful) {
    const bool is_counted = first.mean->order != Spread::Order::kEven;
    for (Recording* microbatch : microbatches) {
      begin_terms(*microbatch, {static_cast<double>(microbatch->rows)});
      if (is_counted) microbatch->pool_weights.push_back(weight_of(*microbatch, microbatch->loss, *first.mean));
      add_term(*microbatch, microbatch->loss, {1, is_counted ? 1 : 0, true});
    }
  } else {
    derive_tail(microbatches, is_doubtful, request, loss);
  }
  return loss;
}

void LossDeriver::derive_tail(std::span<Recording* const> microbatches, bool is_doubtful, const LossRequest& request,
                              DerivedLoss& loss) {
  const bool is_cut = microbatches.size() > 1;
  const Recording* again = is_doubtful ? record_again(microbatches, request) : nullptr;
  const Recording& subject = is_cut && again != nullptr ? *again : *microbatches.front();
  std::optional<Comparison> comparison;
  if (again != nullptr && is_cut) comparison.emplace(subject, *again, microbatches);
  if (again != nullptr && !is_cut) comparison.emplace(subject, *again, std::array{&subject, &subject});

  const auto keep_apart = [&] {
    weigh_microbatches(microbatches);
    loss.depends_on_microbatches = true;
  };
  if (is_cut && is_doubtful && again == nullptr) {
    warn_of_unseen_batch(loss.warnings);
    return keep_apart();
  }
  const RowAnalysis analysis = analyze_rows(subject, comparison ? &*comparison : nullptr, probe_);
  const Spread& spread = analysis.values[subject.loss].spread;
  // Nothing has been reduced if the loss is that of one row, or is known.
  if (spread.has_rows() || subject.provenance_of(subject.loss) != nullptr) {
    weigh_microbatches(microbatches);
    return;
  }

  std::variant<Tail, Cause> found = cut_tail(subject, analysis, microbatches);
  if (const Cause* cause = std::get_if<Cause>(&found)) {
    warn_of_separate_microbatches(*cause, request, loss.warnings);
    return keep_apart();
  }
  Tail& tail = std::get<Tail>(found);
  if (tail.inner_nodes > 0 && tail.bytes() > request.memory_limit / 2) {
    warn_of_large_tail(analysis.values[subject.loss].cause, tail.bytes(), request, loss.warnings);
    return keep_apart();
  }
  if (tail.mixing && (request.has_replicas || request.accumulates))
    warn_of_separate_parts(*tail.mixing, request, loss.warnings);
  if (tail.mixing && !is_cut) {
    weigh_microbatches(microbatches);
    return;
  }
  loss.gradients_scale = analysis.gradients_scale && subject.hooks.empty();
  for (const NumberShare& number : tail.part.numbers)
    loss.constants.push_back(number.role == proto::LossPart::Number::CONSTANT ? number.value : NAN);
  for (size_t i = 0; !analysis.injections.empty() && i < microbatches.size(); ++i)
    remove_injections(*microbatches[i], Alignment(subject, *microbatches[i]), analysis);
  if (!lower_to_pools(tail, microbatches, request.model)) loss.tail = std::make_shared<const Tail>(std::move(tail));
}

const Recording* LossDeriver::record_again(std::span<Recording* const> microbatches, const LossRequest& request) const {
  // A step function that reads an activation makes the forward run, on all the rows at once.
  constexpr int64_t kValuesAtOnce = 4;
  int64_t bytes = 0;
  for (const Recording* microbatch : microbatches) {
    int64_t largest = 0;
    for (size_t i = 0; microbatch->first_read && i < microbatch->graph.values.size(); ++i) {
      if (microbatch->graph.producer(static_cast<ValueId>(i)) != nullptr)
        largest = std::max(largest, microbatch->graph.values[i].type.bytes());
    }
    bytes += kValuesAtOnce * largest * (microbatches.size() == 1 ? 2 : 1);
  }
  const Recording* again = bytes > request.memory_limit ? nullptr : request.record_again(microbatches.size() == 1);
  return again != nullptr && again->loss != kNoValue ? again : nullptr;
}

LossDeriver::Verdict LossDeriver::verdict_on(const Recording& recording) {
  const uint64_t key =
      Digest(recording.graph.structure).add(recording.provenance_digest.value()).add(recording.rows).value();
  if (const Verdict* cached = verdicts_.find(key)) return *cached;
  const RowAnalysis analysis = analyze_rows(recording, nullptr, probe_);
  const Spread& spread = analysis.values[recording.loss].spread;
  const bool is_mean = spread.is_reduced() && spread.combiner.kind == Combiner::Kind::kMean &&
                       !analysis.tail.contains(recording.graph.producer(recording.loss));
  Verdict verdict{.mean = is_mean ? std::optional(spread) : std::nullopt,
                  .is_doubtful = analysis.is_doubtful,
                  .mixes_inside = find_mixing_inside(recording, analysis).has_value(),
                  .gradients_scale = analysis.gradients_scale,
                  .outline = analysis.outline.value(),
                  .numbers_digest = analysis.numbers_digest,
                  .means = analysis.means};
  for (const auto& [buffer, contents] : recording.graph.states)
    verdict.writes[buffer] = kind_of_write(recording.graph, analysis, contents);
  for (const RequestedHook& hook : recording.hooks) {
    const ValueId value = hook.values.front();
    if (!spread.is_same() && analysis.values[value].spread.is_same())
      verdict.shared_hook = recording.graph.values[value].anchor;
  }
  return verdicts_.insert(key, std::move(verdict), 1);
}

}  // namespace pipewright
