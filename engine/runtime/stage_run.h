// A StageRun is one microbatch on one stage, from its forward until its last weight gradient.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <torch/csrc/autograd/edge.h>

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/parameters/gradient_buckets.h"
#include "engine/parameters/pipeline_rank.h"
#include "engine/runtime/group_peers.h"
#include "engine/runtime/microbatch.h"
#include "engine/runtime/stash.h"
#include "tensors/model_tensors.h"

namespace pipewright {

// This maps each link to the tensors that cross it, or to their gradients.
using Messages = std::map<Link, Tensors>;

class StageRun final : Interpreter::Environment {
 public:
  // Without `gradients` there is no backward, and without `shards` no weight is sharded. What the forward does not keep
  // is computed again with the same draws and buffers.
  // `on_bucket_complete` is called when a bucket has got its last gradient, which may be in the middle of a backward.
  StageRun(const Microbatch& microbatch, int stage, const PipelineRank& rank, GradientBuckets* gradients,
           ShardExchange* shards, std::function<void()> on_bucket_complete);
  StageRun(const StageRun&) = delete;
  StageRun& operator=(const StageRun&) = delete;

  // Takes the values of the links that end here, and returns those of the links that start here.
  Messages forward(Messages received, int microbatch_index, BatchResults& results);
  // Does the same for gradients, in the other direction. `seeds` are the gradients of the loss terms. The weight
  // gradients of kernels are added at once, unless they are deferred until `finish`.
  Messages backward(Messages received, std::span<const at::Tensor> seeds, bool defer_weight_gradients);
  void finish();

 private:
  at::Tensor load(ValueId value) override;
  at::Tensor load_direct(ValueId value) override;
  void take_gradient(ValueId value, Gradient&& gradient) override;
  SumOverReplicas sum_over_replicas() const override;
  TensorPeers* peers() override { return &peers_; }
  const LiveRows* live_rows() const override { return &microbatch_.live_rows; }
  std::span<const GradientHook> hooks() const override { return microbatch_.hooks; }

  // Leaves the stage's results in the interpreter.
  void compute(Messages received, bool tracked);
  // Notes where the backward starts, and lets go of all that autograd has not saved.
  void seal();
  at::Tensor weight(const Value& use);
  void accept(const Crossing& crossing, Tensors tensors);
  void collect(int microbatch_index, BatchResults& results);
  void add_gradient(int parameter, const Gradient& gradient);
  void complete(int parameter);

  const Microbatch& microbatch_;
  const Executable& executable_;
  const Graph& graph_;
  int stage_;
  const PipelineRank& rank_;
  GradientBuckets* gradients_;
  ShardExchange* shards_;
  bool recompute_;  // If this is set, the stage keeps only its inputs.
  std::function<void()> on_bucket_complete_;
  GroupPeers peers_;
  Interpreter interpreter_;
  std::optional<Stash> stash_;

  bool tracked_ = false;
  Messages inputs_;  // They are kept only for recomputation.
  std::map<int, at::Tensor> states_;
  // Each use of a parameter has a history of its own, so that their gradients meet in the bucket, in fp32.
  absl::flat_hash_map<ValueId, at::Tensor> tracked_parameters_;
  // Only edges are kept, so a value's memory goes as soon as it is sent, unless autograd saved it.
  absl::flat_hash_map<ValueId, torch::autograd::Edge> exits_;
  absl::flat_hash_map<ValueId, at::Tensor> entry_gradients_;
  // For each parameter, this counts the gradients that the backward has yet to add.
  absl::flat_hash_map<int, int> due_;
  std::optional<std::deque<std::pair<int, Gradient>>> deferred_;
};

}  // namespace pipewright
