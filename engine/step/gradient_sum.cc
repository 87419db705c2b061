#include "engine/step/gradient_sum.h"

namespace pipewright {

GradientSum::GradientSum(GradientBuckets& buckets, const PipelineRank& rank, std::optional<double> loss_scale)
    : buckets_(buckets), rank_(rank), loss_scale_(loss_scale), trained_(rank.model.parameters().size()) {
  buckets_.open();
}

void GradientSum::count(const StepTotals& totals) {
  weights_.resize(std::max(weights_.size(), totals.weights.size()));
  for (size_t pool = 0; pool < totals.weights.size(); ++pool) weights_[pool] += totals.weights[pool];
  for (size_t parameter = 0; parameter < trained_.size(); ++parameter) {
    if (totals.trained[parameter]) trained_[parameter] = true;
  }
}

BatchResults GradientSum::add(const ReadyBatch& batch, const StepTotals& totals, const RunBatch& run) {
  count(totals);
  if (totals.trained_pools.empty()) return run(batch, nullptr);
  const int pool = *totals.trained_pools.begin();
  if (totals.trained_pools.size() > 1 || (stand_in_ && stand_in_->pool != pool)) {
    return run(deferred_.emplace_back(batch), nullptr);
  }
  if (!stand_in_) stand_in_ = {pool, weights_[pool]};
  const Backward backward{buckets_, std::vector<double>(weights_.size(), loss_scale_.value_or(1) / stand_in_->weight)};
  return run(batch, &backward);
}

BatchResults GradientSum::close(const ReadyBatch& batch, const StepTotals& totals, const RunBatch& run) {
  count(totals);
  if (stand_in_) buckets_.scale(stand_in_->weight / weights_[stand_in_->pool]);
  Backward backward{buckets_, {}};
  for (const double weight : weights_)
    backward.pool_scales.push_back(weight > 0 ? loss_scale_.value_or(1) / weight : 0);
  for (const ReadyBatch& earlier : std::exchange(deferred_, {})) run(earlier, &backward);

  std::vector<int> contributions(trained_.size());
  for (const Microbatch& microbatch : batch.microbatches) {
    for (int stage = 0; stage < rank_.placement.stages(); ++stage) {
      if (rank_.placement.partition_of(stage) != rank_.pipeline.rank()) continue;
      for (const int parameter : microbatch.executable->stages[stage].trained) ++contributions[parameter];
    }
  }
  buckets_.expect(trained_, contributions);
  backward.reduces = true;
  BatchResults results = run(batch, &backward);
  squares_ = buckets_.close(loss_scale_);
  return results;
}

}  // namespace pipewright
