// The gradient of one update, summed over one call of train_step or over several with `accumulate`.
//
// Each pool of the loss is divided by its total weight, which is only known at the closing call. While one pool alone
// has gradients, they are taken against a stand-in weight and corrected at the end. Two pools need two corrections, and
// their gradients share a bucket. So the backward of such a batch is put off: its recording is kept, and runs again,
// with the same draws and buffers, at the closing call.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/execution/executor.h"
#include "engine/step_totals.h"

namespace pipewright {

// Microbatches that are placed and ready to run.
struct Pass {
  std::vector<Microbatch> microbatches;
  std::map<int, at::Tensor> states;  // the buffers that they write to, as they were before
};
// `backward` may be null.
using RunPass = std::function<StepProducts(const Pass& pass, const Backward* backward)>;

class GradientSum {
 public:
  // The backward is that of the loss times `loss_scale`, and the finished gradients are divided by it.
  GradientSum(GradientBuckets& buckets, const Site& site, std::optional<double> loss_scale);

  // Each runs `pass`, with or without its backward.
  StepProducts add(const Pass& pass, const StepTotals& totals, const RunPass& run);
  StepProducts close(const Pass& pass, const StepTotals& totals, const RunPass& run);

  // Once it is closed, and with a loss scale: see GradientBuckets::close.
  const at::Tensor& squares() const { return squares_; }

  // Of the batches so far.
  int pools() const { return static_cast<int>(weights_.size()); }

 private:
  void count(const StepTotals& totals);

  GradientBuckets& buckets_;
  Site site_;
  std::optional<double> loss_scale_;
  at::Tensor squares_;
  std::vector<double> weights_;  // by pool
  std::vector<bool> trained_;    // by parameter

  struct StandIn {
    int pool;
    double weight;
  };
  std::optional<StandIn> stand_in_;
  std::vector<Pass> put_off_;
};

}  // namespace pipewright
