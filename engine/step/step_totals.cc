#include "engine/step/step_totals.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <cmath>

#include "engine/transport/collectives.h"
#include "proto/step.pb.h"

namespace pipewright {
namespace {

// Returns the part of a loss that is the sum of its pools.
Part part_of_pools(std::span<const Microbatch> microbatches) {
  Part part;
  for (const Microbatch& microbatch : microbatches) {
    const std::vector<double>& weights = microbatch.pool_weights;
    if (weights.empty()) continue;
    part.rows += microbatch.rows;
    part.items += weights[weights.size() > 1 ? 1 : 0];
    part.totals.resize(std::max(part.totals.size(), weights.size()), {{}, 0});
    for (size_t pool = 0; pool < weights.size(); ++pool) part.totals[pool].weight += weights[pool];
  }
  return part;
}

// Returns zero unless there is one microbatch and it has such norms.
uint64_t digest_of_synchronized_norms(const RecordedStep& step) {
  if (!step.first_synchronized_norm || step.microbatches.size() != 1) return 0;
  const Graph& graph = *step.microbatches.front().graph;
  Digest digest = Digest().add(graph.roots.empty());
  for (const Node& node : graph.nodes) {
    if (node.spans_replicas)
      digest.add(graph.type(node.inputs[0]).sizes[1]).add(graph.values[node.inputs[0]].has_gradient);
  }
  return digest.value();
}

proto::StepSummary summarize(const RecordedStep& step, const std::set<int>& changed_buffers, bool is_apart) {
  const std::shared_ptr<const Tail>& tail = step.loss.tail;
  proto::StepSummary summary;
  summary.set_has_batch(step.has_batch);
  summary.set_has_draws(step.has_draws);
  if (!is_apart) summary.mutable_constants()->Assign(step.loss.constants.begin(), step.loss.constants.end());
  summary.set_microbatches(static_cast<int>(step.microbatches.size()));
  summary.mutable_changed_buffers()->Assign(changed_buffers.begin(), changed_buffers.end());
  *summary.mutable_part() = (tail ? tail->part : part_of_pools(step.microbatches)).to_message();
  summary.mutable_part()->set_is_apart(is_apart);
  summary.set_needs_forwards(tail && !tail->is_linear);
  summary.set_synchronized_norms(digest_of_synchronized_norms(step));
  summary.set_depends_on_microbatches(step.loss.depends_on_microbatches);
  summary.mutable_warnings()->insert(step.loss.warnings.begin(), step.loss.warnings.end());
  for (const auto& [parameter, rows] : step.sparse_rows)
    (*summary.mutable_sparse_rows())[parameter].mutable_rows()->Assign(rows.begin(), rows.end());

  absl::flat_hash_set<const Graph*> graphs;
  for (const Microbatch& microbatch : step.microbatches) {
    if (!tail && !is_apart && !microbatch.pool_weights.empty())
      summary.add_pool_counts(static_cast<int>(microbatch.pool_weights.size()));
    if (!microbatch.terms.empty()) summary.set_has_term(true);
    if (!microbatch.graph->roots.empty()) summary.set_has_trained_term(true);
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
  const bool is_apart = store.mesh().config().loss_scope() == proto::Config::REPLICA;
  std::vector<proto::StepSummary> summaries(store.mesh().layout().replicas(),
                                            summarize(step, changed_buffers, is_apart));
  if (summaries.size() > 1) {
    const std::vector<std::string> texts = store.mesh().job().abort_on_error(
        [&] { return all_gather(store.mesh().replicas(), summaries.front().SerializeAsString()); });
    for (size_t i = 0; i < texts.size(); ++i) ABSL_CHECK(summaries[i].ParseFromString(texts[i]));
  }

  StepTotals totals{.trained = std::vector<bool>(store.tensors()->parameters().size()),
                    .synchronizes_norms = summaries.front().synchronized_norms() != 0};
  for (const proto::StepSummary& summary : summaries) {
    totals.any_batch |= summary.has_batch();
    totals.has_draws |= summary.has_draws();
    const auto& constants = summaries.front().constants();
    for (int i = 0; constants.size() == summary.constants_size() && i < constants.size(); ++i)
      totals.constants_differ |= std::islessgreater(constants[i], summary.constants(i));
    totals.microbatches += summary.microbatches();
    totals.changed_buffers.insert(summary.changed_buffers().begin(), summary.changed_buffers().end());
    for (const int parameter : summary.trained_parameters()) totals.trained[parameter] = true;
    for (const auto& [parameter, rows] : summary.sparse_rows())
      totals.sparse_rows[parameter].insert(rows.rows().begin(), rows.rows().end());
    totals.any_tail |= totals.parts.emplace_back(Part::from_message(summary.part())).form != 0;
    totals.any_term |= summary.has_term();
    totals.any_trained_term |= summary.has_trained_term();
    totals.pool_counts.insert(summary.pool_counts().begin(), summary.pool_counts().end());
    totals.needs_forwards |= summary.needs_forwards();
    totals.synchronizes_norms &= summary.synchronized_norms() == summaries.front().synchronized_norms();
    totals.depends_on_microbatches |= summary.depends_on_microbatches();
    totals.warnings.insert(summary.warnings().begin(), summary.warnings().end());
  }
  totals.largest =
      static_cast<int>(std::ranges::max_element(summaries, {}, &proto::StepSummary::largest_bytes) - summaries.begin());
  return totals;
}

}  // namespace pipewright
