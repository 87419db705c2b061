#pragma once

#include <ATen/core/Tensor.h>
#include <torch/optim/optimizer.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace pipewright {

using NamedTensors = std::map<std::string, at::Tensor>;
using Optimizers = std::vector<std::reference_wrapper<torch::optim::Optimizer>>;

// A step function returns a StepOutput when the loss alone is not enough.
struct StepOutput {
  // This is the loss of the rows that the step function was given. It may be undefined in eval_step.
  at::Tensor loss{};
  // If this is set, the step's loss is the mean of the microbatches' own, each counted as this many items. Otherwise it
  // is what the step function would give on the whole batch.
  std::optional<double> weight{};
  NamedTensors tensors{};  // These tensors come back, detached, on every rank of this pipeline.
};

// A JoinedLoss takes the outputs of all microbatches of all replicas. Each is joined along axis 0, or averaged if it
// has no axes. They are ordinary CPU tensors, and the gradient of the result flows back through them to the model.
using JoinedLoss = std::function<at::Tensor(const NamedTensors& outputs)>;

struct StepOptions {
  // Set this if more batches follow before the update. After the closing call, the gradients are those of the loss over
  // all batches; until then, clipping, updating, saving and gathering gradients are errors.
  bool accumulate = false;
  // If this is set, the step function returns only outputs, and this gives the loss. It may be called several times, on
  // any rank, until the closing call.
  JoinedLoss loss{};
};

// Reading a StepResult is never collective.
class StepResult {
 public:
  // Returns the loss over all microbatches and replicas of this call. A mean over no items is zero. It is the same on
  // every rank.
  double loss() const { return loss_; }
  // Returns how many items the loss is a mean over. For a loss of several terms, that is its first count of labels or
  // of masked items, or else the rows.
  double weight() const { return weight_; }
  // Returns true if no replica had a batch.
  bool done() const { return done_; }
  // Under `stop_on_signal`, returns whether any rank has had SIGTERM or SIGUSR1. It turns true on all ranks at the same
  // step.
  bool stop_requested() const { return stop_requested_; }
  // Returns the time that this rank spent before its first stage could start: slicing, recording, and waiting for the
  // others to agree.
  double overhead_seconds() const { return overhead_seconds_; }

  // Returns one of this replica's named outputs, as a tensor for each microbatch that returned it.
  const std::vector<at::Tensor>& each(const std::string& name) const;
  // Returns the tensors of each(name), joined along `axis`. The result is undefined if this replica had no rows.
  at::Tensor concat(const std::string& name, int64_t axis = 0) const;

 private:
  friend class StepResultBuilder;

  double loss_ = 0;
  double weight_ = 0;
  double overhead_seconds_ = 0;
  bool done_ = false;
  bool stop_requested_ = false;
  bool has_rows_ = false;
  std::map<std::string, std::vector<at::Tensor>> tensors_;
};

}  // namespace pipewright
