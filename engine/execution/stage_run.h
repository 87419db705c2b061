// One microbatch on one stage, from its forward until its last weight gradient.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <torch/csrc/autograd/edge.h>

#include <map>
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
  // Without `gradients` there is no backward.
  StageRun(const Microbatch& microbatch, int stage, const ModelTensors& model, GradientBuckets* gradients);
  StageRun(const StageRun&) = delete;
  StageRun& operator=(const StageRun&) = delete;

  // Takes the values of the links that end here, and returns those of the links that start here.
  Messages forward(Messages received, int microbatch_index, StepProducts& products);
  // The same for gradients, the other way. `pool_scales` is one over each pool's total weight.
  Messages backward(const Messages& received, std::span<const double> pool_scales);

 private:
  void accept(const Crossing& crossing, Tensors tensors);
  void execute(const Instruction& instruction);
  at::Tensor fetch(ValueId value);
  at::Tensor parameter(int index, bool tracked);
  // A value that leaves the stage. If its gradient comes back, that is where the backward starts.
  at::Tensor release(ValueId value);
  void collect(int microbatch_index, StepProducts& products);
  void add_gradient(int parameter, const AddGradient& add);

  const Microbatch& microbatch_;
  const Program& program_;
  int stage_;
  const ModelTensors& model_;
  GradientBuckets* gradients_;

  const std::map<int, at::Tensor>* states_ = nullptr;
  absl::flat_hash_map<ValueId, at::Tensor> values_;
  absl::flat_hash_map<int, at::Tensor> tracked_parameters_;
  // Only edges are kept, so a value's memory goes as soon as it is sent, unless autograd saved it.
  absl::flat_hash_map<ValueId, torch::autograd::Edge> exits_;
  absl::flat_hash_map<ValueId, at::Tensor> entry_gradients_;
  // By parameter: the gradients that the backward has yet to add.
  absl::flat_hash_map<int, int> due_;
};

}  // namespace pipewright
