// A GradientSum is the gradient of one update, summed over one call of train_step or over several with `accumulate`.
//
// The loss is that of all the calls' batches together, so the gradients of a batch's terms are known only at the
// closing call. If later batches can only scale them all alike, as they do for one mean, the backward runs at once, and
// the buckets are corrected at the end. Otherwise the backward is deferred: the recording is kept, and runs again, with
// the same draws and buffers, at the closing call. Replicas that shard the weights add to each other's buckets, so they
// share that correction, and each takes part in every backward of any.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "engine/step/batch_loss.h"

namespace pipewright {

// This callback runs a batch. `backward` is null if only the forwards are to run.
using RunBatch = std::function<BatchResults(const ReadyBatch& batch, const Backward* backward)>;

class GradientSum {
 public:
  // The backward is that of the loss times `loss_scale`, and the finished gradients are divided by it. `has_room` says
  // whether the plan lets a rank hold all its microbatches between their forwards and their backwards.
  GradientSum(GradientBuckets& buckets, const PipelineRank& rank, std::optional<double> loss_scale, bool has_room);

  // Each runs `batch`, with or without its backward, and settles its loss. See GradientBuckets::close for `measures`.
  BatchResults add(const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals,
                   const RunBatch& run);
  BatchResults close(const ReadyBatch& batch, const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals,
                     bool measures, const RunBatch& run);

  // Returns the parts of the batches so far.
  const Ledger& ledger() const { return ledger_; }

 private:
  void count(const std::shared_ptr<BatchLoss>& loss, const StepTotals& totals);
  // Returns the factor by which the gradients in the buckets differ from those for the ledger as it is now.
  double drift() const;
  void find_reference(const BatchLoss& loss);
  void expect_gradients(const ReadyBatch& batch);

  GradientBuckets& buckets_;
  PipelineRank rank_;
  std::optional<double> loss_scale_;
  bool has_room_;
  std::vector<bool> trained_;  // The vector is indexed by parameter.
  std::vector<std::shared_ptr<BatchLoss>> losses_;
  Ledger ledger_;

  // This is the first loss whose backward ran at once, and the first gradient of one of its terms as it was then. Of
  // the replicas that share their buckets, one has the loss.
  struct Reference {
    int sharer;
    uint64_t scaling;
    const BatchLoss* loss;
    double seed;
  };
  std::optional<Reference> reference_;
  std::vector<std::pair<ReadyBatch, const BatchLoss*>> deferred_;  // The loss is null for another replica's batch.
};

}  // namespace pipewright
