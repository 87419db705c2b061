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

// What a step function returns when the loss alone is not enough.
struct StepOutput {
  at::Tensor loss{};               // a mean over this microbatch; may be undefined in eval_step
  std::optional<double> weight{};  // what it is a mean over; worked out from the loss if left out
  NamedTensors tensors{};          // come back, detached, on every rank of this pipeline
};

struct StepOptions {
  // More batches follow before the update. After the closing call, the gradients are those of the mean loss over all;
  // until then, clipping, updating, saving and gathering gradients are errors.
  bool accumulate = false;
};

// Reading one is never collective.
class StepResult {
 public:
  // The mean over all microbatches and replicas of this call, the same on every rank. Zero if its weight is zero.
  double loss() const { return loss_; }
  // What that is a mean over. For a loss of several terms: the labels of its first cross-entropy, or else the rows.
  double weight() const { return weight_; }
  // Whether no replica had a batch.
  bool done() const { return done_; }
  // Under `stop_on_signal`: whether any rank has had SIGTERM or SIGUSR1. It turns true on all at the same step.
  bool stop_requested() const { return stop_requested_; }
  // What this rank spent before its first stage could start: slicing, recording, and waiting for the others to agree.
  double overhead_seconds() const { return overhead_seconds_; }

  // One of this replica's named outputs: a tensor for each microbatch that returned it.
  const std::vector<at::Tensor>& each(const std::string& name) const;
  // The same, joined along `axis`. Undefined if this replica had no rows.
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
