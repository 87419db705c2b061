// One microbatch on one stage, from its forward until its last weight gradient.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <torch/csrc/autograd/edge.h>

#include <deque>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/execution/microbatch.h"
#include "engine/update/gradient_buckets.h"
#include "tracer/model_tensors.h"

namespace pipewright {

// The tensors of one crossing, or their gradients, by link.
using Messages = std::map<Link, Tensors>;

class StageRun {
 public:
  // Without `gradients` there is no backward. With `recompute` the forward keeps only its inputs, and is run again at
  // the start of the backward, with the same draws and buffers.
  StageRun(const Microbatch& microbatch, int stage, const ModelTensors& model, at::Device device,
           GradientBuckets* gradients, bool recompute);
  StageRun(const StageRun&) = delete;
  StageRun& operator=(const StageRun&) = delete;

  // Takes the values of the links that end here, and returns those of the links that start here.
  Messages forward(Messages received, int microbatch_index, StepProducts& products);
  // The same for gradients, the other way. `pool_scales` is one over each pool's total weight. The weight gradients of
  // kernels are added at once, or else `put_off` until `finish`.
  Messages backward(Messages received, std::span<const double> pool_scales, bool put_off);
  void finish();

 private:
  // Leaves the stage's results in `values_`.
  void compute(Messages received, bool tracked);
  // Notes where the backward starts, and lets go of all that autograd has not saved.
  void seal();
  void accept(const Crossing& crossing, Tensors tensors);
  void execute(const Instruction& instruction);
  at::Tensor fetch(ValueId value);
  at::Tensor parameter(int index, bool tracked);
  void collect(int microbatch_index, StepProducts& products);
  void add_gradient(int parameter, const Gradient& gradient);

  const Microbatch& microbatch_;
  const Program& program_;
  int stage_;
  const ModelTensors& model_;
  at::Device device_;
  GradientBuckets* gradients_;
  bool recompute_;

  bool tracked_ = false;
  Messages inputs_;  // for recomputing
  std::map<int, at::Tensor> states_;
  absl::flat_hash_map<ValueId, at::Tensor> values_;
  absl::flat_hash_map<int, at::Tensor> uploaded_;  // known values
  absl::flat_hash_map<int, at::Tensor> tracked_parameters_;
  // Only edges are kept, so a value's memory goes as soon as it is sent, unless autograd saved it.
  absl::flat_hash_map<ValueId, torch::autograd::Edge> exits_;
  absl::flat_hash_map<ValueId, at::Tensor> entry_gradients_;
  // By parameter: the gradients that the backward has yet to add.
  absl::flat_hash_map<int, int> due_;
  std::optional<std::deque<std::pair<int, Gradient>>> put_off_;
};

}  // namespace pipewright
