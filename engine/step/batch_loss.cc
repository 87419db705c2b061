#include "engine/step/batch_loss.h"

#include <ATen/ATen.h>

#include <set>

#include "engine/transport/collectives.h"
#include "tensors/modes.h"

namespace pipewright {

BatchLoss::BatchLoss(const ParameterStore& store, const ReadyBatch& batch, const DerivedLoss& derived,
                     const StepTotals& totals)
    : store_(store),
      tail_(derived.tail),
      parts_(totals.parts),
      microbatches_(batch.microbatches.size()),
      any_tail_(totals.any_tail),
      needs_forwards_(totals.needs_forwards) {
  std::set<int> trained_pools;
  for (int index = 0; const Microbatch& microbatch : batch.microbatches) {
    for (size_t i = 0; const LossTerm& term : microbatch.terms) {
      const ValueId value = microbatch.graph->loss_terms[i++];
      entries_.push_back({index, term, microbatch.pool_weights[term.pool], microbatch.graph->type(value),
                          store.placement().partition_of(microbatch.executable->owner_of(value))});
      if (term.differentiable) trained_pools.insert(term.pool);
    }
    ++index;
  }
  trains_ = !trained_pools.empty();
  // Replicas that share a batch norm must run their backwards together, so none of them may go ahead.
  if (!derived.gradients_scale || totals.synchronizes_norms) return;
  if (own().is_apart && !needs_forwards_) {
    scaling_ = 0;
  } else if (tail_ ? tail_->scales_alike : trained_pools.size() == 1) {
    scaling_ = tail_ ? own().form : *trained_pools.begin();
  }
}

void BatchLoss::add_parts_to(Ledger& ledger) const {
  for (const Part& part : parts_) {
    if (part.rows > 0) ledger.push_back(&part);
  }
}

void BatchLoss::settle(BatchResults& results) {
  results.download();
  Ledger ledger;
  add_parts_to(ledger);
  const Mesh& mesh = store_.mesh();
  std::vector<Shared> shared;
  std::vector<size_t> taken(microbatches_);
  for (Entry& entry : entries_) {
    const at::Tensor value = std::exchange(results.terms[entry.microbatch][taken[entry.microbatch]++], {});
    if (!tail_ && value.defined()) share_of_loss_ += factor_of(entry, ledger) * value.item<double>();
    if (!tail_) continue;
    shared.push_back({entry.value = entry.type.empty(), entry.owner});
    if (value.defined()) entry.value.copy_(value.to_dense());
  }
  broadcast_all(mesh.pipeline(), shared);
  if (any_tail_) exchange_totals(ledger);
  if (!tail_ || mesh.partition() != 0) return;
  int64_t weight = 0;
  for (const Part* part : ledger) weight += part->weight();
  share_of_loss_ = run_tail(terms(/*tracked=*/false), ledger).finish().item<double>() * own().weight() / weight;
}

void BatchLoss::exchange_totals(const Ledger& ledger) {
  const Mesh& mesh = store_.mesh();
  // A part that is alone in a linear loss has nothing to tell, now or later.
  if (parts_.size() == 1 && !needs_forwards_) return;
  Part& mine = parts_[mesh.replica()];
  if (tail_) mine.totals = run_tail(terms(/*tracked=*/false), ledger).shares();
  if (parts_.size() == 1) return;
  for (size_t replica = 0;
       const std::string& text : all_gather(mesh.replicas(), mine.to_message().SerializeAsString())) {
    proto::LossPart message;
    ABSL_CHECK(message.ParseFromString(text));
    parts_[replica++] = Part::from_message(message);
  }
}

Seeds BatchLoss::seeds(const Ledger& ledger, double scale) const {
  std::vector<at::Tensor> gradients(entries_.size());
  if (tail_ && trains_) {
    const ModeGuard tracked(true);
    const std::vector<Term> leaves = terms(/*tracked=*/true);
    gradients = term_gradients(run_tail(leaves, ledger).finish(), leaves);
    scale *= weight_of_loss(own(), ledger);
  }
  Seeds seeds(microbatches_);
  for (size_t i = 0; const Entry& entry : entries_) {
    at::Tensor& seed = seeds[entry.microbatch].emplace_back(std::move(gradients[i++]));
    if (seed.defined()) seed = seed.to(at::promote_types(seed.scalar_type(), at::kDouble)) * scale;
    if (!tail_ && entry.term.differentiable) seed = at::scalar_tensor(scale * factor_of(entry, ledger), at::kDouble);
  }
  return seeds;
}

double BatchLoss::factor_of(const Entry& entry, const Ledger& ledger) const {
  double total = 0;
  for (const Part* part : ledger) total += own().joins(*part) ? part->totals[entry.term.pool].weight : 0;
  return entry.term.coefficient * entry.weight / total * weight_of_loss(own(), ledger);
}

std::vector<Term> BatchLoss::terms(bool tracked) const {
  std::vector<Term> terms;
  for (const Entry& entry : entries_) {
    at::Tensor value = entry.value.defined() ? entry.value.detach() : entry.type.empty().zero_();
    terms.push_back({entry.term.pool, entry.weight, value.requires_grad_(tracked && entry.term.differentiable)});
  }
  return terms;
}

TailRun BatchLoss::run_tail(std::span<const Term> terms, const Ledger& ledger) const {
  return {*tail_, terms, own(), ledger, *store_.tensors(), store_.mesh().device().get()};
}

}  // namespace pipewright
