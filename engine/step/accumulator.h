// The accumulator owns a model's gradients from step to step: their buckets, the sum that is open, and the verdict on
// whether the latest sum overflowed.
#pragma once

#include <optional>
#include <vector>

#include "engine/parameters/gradient_norm.h"
#include "engine/parameters/loss_scale.h"
#include "engine/step/gradient_sum.h"

namespace pipewright {

class Accumulator {
 public:
  // The loss scale is present under fp16. It belongs to the caller, who saves it in checkpoints.
  // Closing a sum tells `norm` of the gradients, unless that is null.
  Accumulator(ParameterStore& store, std::optional<LossScale>& loss_scale, GradientNorm* norm)
      : store_(store), loss_scale_(loss_scale), norm_(norm) {}

  // Throws an Error if a batch with these totals cannot be added to the open sum.
  void check_can_add(const StepTotals& totals) const;
  // Runs the batch with its backward, and if `closing`, gives the parameters their gradients. The call is collective.
  BatchResults add(const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals,
                   std::vector<bool> trainable, bool closing, const RunBatch& run);
  void forget_plan() { buckets_.reset(); }

  // A sum is open while a train_step with `accumulate` waits for its closing call.
  bool is_open() const { return sum_.has_value(); }
  Ledger open_parts() const { return sum_ ? sum_->ledger() : Ledger(); }
  bool has_buckets() const { return buckets_.has_value(); }
  int64_t bytes() const { return buckets_ ? buckets_->bytes() : 0; }
  bool overflowed() const { return overflowed_; }

 private:
  GradientSum& open(const StepTotals& totals, std::vector<bool> trainable);
  void review(LossScale& loss_scale, double squares);

  ParameterStore& store_;
  std::optional<LossScale>& loss_scale_;
  GradientNorm* norm_;
  std::optional<GradientBuckets> buckets_;
  std::optional<GradientSum> sum_;
  bool overflowed_ = false;
};

}  // namespace pipewright
