#include "engine/step/gradient_sum.h"

#include <ATen/ATen.h>

#include <cmath>

namespace pipewright {
namespace {

double first_of(const Seeds& seeds) {
  for (const std::vector<at::Tensor>& microbatch : seeds) {
    for (const at::Tensor& seed : microbatch) {
      if (seed.defined() && seed.numel() > 0) return at::real(seed).flatten()[0].item<double>();
    }
  }
  return 0;
}

// Returns each member's value.
template <class T>
std::vector<T> from_each(Group& group, T own) {
  static_assert(std::is_trivially_copyable_v<T>);
  std::vector<T> all(group.size());
  group.all_gather(at::from_blob(all.data(), {group.size(), sizeof(T)}, at::kByte),
                   at::from_blob(&own, {sizeof(T)}, at::kByte))();
  return all;
}

}  // namespace

GradientSum::GradientSum(GradientBuckets& buckets, const PipelineRank& rank, std::optional<double> loss_scale,
                         bool has_room)
    : buckets_(buckets),
      rank_(rank),
      loss_scale_(loss_scale),
      has_room_(has_room),
      trained_(rank.model.parameters().size()) {
  buckets_.open();
}

void GradientSum::count(const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals) {
  losses_.emplace_back(loss)->add_parts_to(ledger_);
  for (size_t parameter = 0; parameter < trained_.size(); ++parameter) {
    if (totals.trained[parameter]) trained_[parameter] = true;
  }
}

double GradientSum::drift() const {
  const Reference& reference = reference_.value();
  const double own = reference.loss != nullptr ? first_of(reference.loss->seeds(ledger_, 1)) / reference.seed : 0;
  return from_each(rank_.mesh.sharers(), own)[reference.sharer];
}

void GradientSum::find_reference(const BatchLoss& loss) {
  Group& sharers = rank_.mesh.sharers();
  const double seed = loss.trains() && loss.scaling() ? first_of(loss.seeds(ledger_, 1)) : 0;
  const auto offers = from_each(sharers, std::isnormal(seed) ? loss.scaling() : std::nullopt);
  for (int sharer = 0; sharer < sharers.size() && !reference_; ++sharer) {
    if (const std::optional<uint64_t> scaling = offers[sharer])
      reference_ = {sharer, *scaling, sharer == sharers.rank() ? &loss : nullptr, seed};
  }
}

BatchResults GradientSum::add(const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals,
                              const RunBatch& run) {
  count(loss, totals);
  if (!reference_) find_reference(*loss);
  const double factor = reference_ ? drift() : 0;
  const bool runs_now = std::isnormal(factor) && loss->trains() && reference_ && loss->scaling() == reference_->scaling;
  const bool runs_later = !runs_now && loss->trains();
  const auto on_any = [&](bool own) { return std::ranges::count(from_each(rank_.mesh.sharers(), int{own}), 1) > 0; };

  std::optional<Backward> backward;
  if (on_any(runs_now)) {
    backward.emplace(
        buckets_, runs_now ? loss->seeds(ledger_, loss_scale_.value_or(1) / factor) : Seeds(batch.microbatches.size()));
  }
  if (on_any(runs_later)) deferred_.emplace_back(runs_later ? batch : ReadyBatch(), runs_later ? loss.get() : nullptr);
  BatchResults results = run(batch, backward ? &*backward : nullptr);
  loss->settle(results);
  return results;
}

BatchResults GradientSum::close(const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss,
                                const StepTotals& totals, bool measures, const RunBatch& run) {
  count(loss, totals);
  const double scale = loss_scale_.value_or(1);
  // If the gradients need the forwards and the activations cannot stay, the forwards run once more, ahead of all else.
  const bool pauses = loss->needs_forwards() && has_room_ && losses_.size() == 1;
  if (loss->needs_forwards() && !pauses) {
    BatchResults first_pass = run(batch, nullptr);
    loss->settle(first_pass);
  }
  for (const std::shared_ptr<BatchLoss>& one : losses_) {
    if (one->needs_forwards() && losses_.size() > 1) one->exchange_totals(ledger_);
  }
  if (reference_) buckets_.scale(drift());
  for (const auto& [earlier, its_loss] : std::exchange(deferred_, {})) {
    const Backward backward{buckets_, its_loss != nullptr ? its_loss->seeds(ledger_, scale) : Seeds()};
    run(earlier, &backward);
  }

  Backward backward{buckets_, pauses ? Seeds() : loss->seeds(ledger_, scale), /*reduces=*/true};
  if (pauses) {
    backward.seeds_after_forwards = [&](BatchResults& results) {
      loss->settle(results);
      return loss->seeds(ledger_, scale);
    };
  }
  expect_gradients(batch);
  BatchResults results = run(batch, &backward);
  results.squares = buckets_.close(loss_scale_, measures);
  results.download();
  if (!loss->needs_forwards()) loss->settle(results);
  return results;
}

void GradientSum::expect_gradients(const ReadyBatch& batch) {
  std::vector<int> contributions(trained_.size());
  for (const Microbatch& microbatch : batch.microbatches) {
    for (int stage = 0; stage < rank_.placement.stages(); ++stage) {
      if (rank_.placement.partition_of(stage) != rank_.pipeline.rank()) continue;
      for (const int parameter : microbatch.executable->stages[stage].trained) ++contributions[parameter];
    }
  }
  buckets_.expect(trained_, contributions);
}

}  // namespace pipewright
