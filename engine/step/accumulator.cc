#include "engine/step/accumulator.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <ranges>

#include "pipewright/error.h"

namespace pipewright {

void Accumulator::check_can_add(const StepTotals& totals) const {
  for (int parameter = 0; is_open() && parameter < std::ssize(totals.trained); ++parameter) {
    if (!totals.trained[parameter] || buckets_.value().holds(parameter)) continue;
    throw Error(absl::StrCat("parameter '", store_.tensors()->parameters()[parameter].name(),
                             "' was unfrozen between accumulated batches. Do that after the closing train_step."));
  }
}

BatchResults Accumulator::add(const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals,
                              std::vector<bool> trainable, bool closing, const RunBatch& run) {
  GradientSum& sum = sum_ ? *sum_ : open(totals, std::move(trainable));
  absl::Cleanup end_sum = [&] { sum_.reset(); };
  const bool will_clip =
      closing && norm_ != nullptr && norm_->take_interest() && !store_.mesh().device().get().is_cpu();
  BatchResults results = closing ? sum.close(batch, loss, totals, will_clip, run) : sum.add(batch, loss, totals, run);
  if (!closing) std::move(end_sum).Cancel();
  if (closing && loss_scale_) review(*loss_scale_, results.squares.item<double>());
  // A parameter that is frozen now may still have a gradient, which the buckets know nothing of.
  const auto is_measured = [&](int parameter) {
    return buckets_->holds(parameter) || !store_.tensors()->parameters()[parameter].tensor.grad().defined();
  };
  if (will_clip && std::ranges::all_of(std::views::iota(0, static_cast<int>(totals.trained.size())), is_measured))
    norm_->remember(results.squares.item<double>());
  return results;
}

GradientSum& Accumulator::open(const StepTotals& totals, std::vector<bool> trainable) {
  // A step function may unfreeze a parameter for a while.
  for (size_t i = 0; i < trainable.size(); ++i) trainable[i] = trainable[i] || totals.trained[i];
  store_.make_masters(trainable);
  if (!buckets_ || !buckets_->fits(trainable)) buckets_.emplace(store_, std::move(trainable));
  return sum_.emplace(*buckets_, store_.pipeline_rank(), loss_scale_ ? std::optional(loss_scale_->scale) : std::nullopt,
                      /*has_room=*/store_.plan()->pipeline() == proto::Config::SIMPLE);
}

void Accumulator::review(LossScale& loss_scale, double squares) {
  overflowed_ = !loss_scale.review(squares, store_.mesh().job().world());
  if (overflowed_ && loss_scale.scale < 1) {
    store_.mesh().warn_once(
        "overflow",
        "gradients overflow under fp16 even without a loss scale, so updates are being skipped. Look for "
        "a NaN in the data, lower the learning rate, or use bf16.");
  }
}

}  // namespace pipewright
