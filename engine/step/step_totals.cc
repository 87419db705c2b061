#include "engine/step/step_totals.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>

#include "engine/transport/collectives.h"
#include "proto/step.pb.h"

namespace pipewright {
namespace {

proto::StepSummary summarize(const RecordedStep& step, const std::set<int>& changed_buffers) {
  proto::StepSummary summary;
  summary.set_has_batch(step.has_batch);
  summary.set_microbatches(static_cast<int>(step.microbatches.size()));
  summary.mutable_changed_buffers()->Assign(changed_buffers.begin(), changed_buffers.end());
  absl::flat_hash_set<const Graph*> graphs;
  for (const Microbatch& microbatch : step.microbatches) {
    if (!microbatch.pool_weights.empty()) summary.add_pool_counts(static_cast<int>(microbatch.pool_weights.size()));
    while (summary.weights_size() < std::ssize(microbatch.pool_weights)) summary.add_weights(0);
    for (int pool = 0; pool < std::ssize(microbatch.pool_weights); ++pool) {
      summary.set_weights(pool, summary.weights(pool) + microbatch.pool_weights[pool]);
    }
    for (const LossTerm& term : microbatch.terms) {
      summary.set_has_term(true);
      if (term.differentiable) summary.add_trained_pools(term.pool);
    }
    if (!graphs.insert(microbatch.graph.get()).second) continue;
    summary.set_largest_bytes(std::max(summary.largest_bytes(), size_of(microbatch)));
    for (const Value& value : microbatch.graph->values) {
      if (value.source == Value::Source::kParameter && value.has_gradient) summary.add_trained_parameters(value.index);
    }
  }
  return summary;
}

}  // namespace

StepTotals total_over_replicas(const ParameterStore& store, const RecordedStep& step,
                               const std::set<int>& changed_buffers) {
  std::vector<proto::StepSummary> summaries(store.mesh().layout().replicas(), summarize(step, changed_buffers));
  if (summaries.size() > 1) {
    const std::vector<std::string> texts = store.mesh().job().abort_on_error(
        [&] { return all_gather(store.mesh().replicas(), summaries.front().SerializeAsString()); });
    for (size_t i = 0; i < texts.size(); ++i) ABSL_CHECK(summaries[i].ParseFromString(texts[i]));
  }

  StepTotals totals{.trained = std::vector<bool>(store.tensors()->parameters().size())};
  for (const proto::StepSummary& summary : summaries) {
    totals.any_batch |= summary.has_batch();
    totals.any_term |= summary.has_term();
    totals.microbatches += summary.microbatches();
    totals.weights.resize(std::max<size_t>(totals.weights.size(), summary.weights_size()));
    for (int pool = 0; pool < summary.weights_size(); ++pool) totals.weights[pool] += summary.weights(pool);
    totals.pool_counts.insert(summary.pool_counts().begin(), summary.pool_counts().end());
    totals.trained_pools.insert(summary.trained_pools().begin(), summary.trained_pools().end());
    totals.changed_buffers.insert(summary.changed_buffers().begin(), summary.changed_buffers().end());
    for (const int parameter : summary.trained_parameters()) totals.trained[parameter] = true;
  }
  totals.largest =
      static_cast<int>(std::ranges::max_element(summaries, {}, &proto::StepSummary::largest_bytes) - summaries.begin());
  return totals;
}

}  // namespace pipewright
