// A GradientSum is the gradient of one update, summed over one call of train_step or over several with `accumulate`.
//
// Each pool of the loss is divided by its total weight, which is only known at the closing call. While one pool alone
// has gradients, they are taken against a stand-in weight and corrected at the end. Two pools need two corrections, and
// their gradients share a bucket. So the backward of such a batch is deferred: its recording is kept, and runs again,
// with the same draws and buffers, at the closing call.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "engine/step/batch_runner.h"
#include "engine/step/step_totals.h"

namespace pipewright {

// This callback runs a batch. `backward` is null if only the forwards are to run.
using RunBatch = std::function<BatchResults(const ReadyBatch& batch, const Backward* backward)>;

class GradientSum {
 public:
  // The backward is that of the loss times `loss_scale`, and the finished gradients are divided by it.
  GradientSum(GradientBuckets& buckets, const PipelineRank& rank, std::optional<double> loss_scale);

  // Each runs `batch`, with or without its backward.
  BatchResults add(const ReadyBatch& batch, const StepTotals& totals, const RunBatch& run);
  BatchResults close(const ReadyBatch& batch, const StepTotals& totals, const RunBatch& run);

  // Returns the sum of squares from GradientBuckets::close. It is set only after `close`, and with a loss scale.
  const at::Tensor& squares() const { return squares_; }

  // Returns the number of pools in the batches so far.
  int pools() const { return static_cast<int>(weights_.size()); }

 private:
  void count(const StepTotals& totals);

  GradientBuckets& buckets_;
  PipelineRank rank_;
  std::optional<double> loss_scale_;
  at::Tensor squares_;
  std::vector<double> weights_;  // The vector is indexed by pool.
  std::vector<bool> trained_;    // The vector is indexed by parameter.

  struct StandIn {
    int pool;
    double weight;
  };
  std::optional<StandIn> stand_in_;
  std::vector<ReadyBatch> deferred_;
};

}  // namespace pipewright
