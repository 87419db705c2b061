// With `shard_optimizer_state`, each replica updates one contiguous shard of every parameter, and has state for that
// shard alone. The stock optimizers treat each element on its own, so nothing else changes.
#pragma once

#include <torch/optim/optimizer.h>

#include "engine/transport/group.h"
#include "tensors/model_tensors.h"

namespace pipewright {

class OptimizerShards {
 public:
  // `replicas` takes tensors on `device`. The updated shards travel in buckets of about this many bytes.
  OptimizerShards(Group& replicas, at::Device device, int64_t bucket_bytes)
      : replicas_(replicas), device_(device), bucket_bytes_(bucket_bytes) {}

  // Returns the type of this replica's shard of such a parameter, or of its state.
  TensorType type_of(const TensorType& whole) const;
  // Copies this replica's shard out of a tensor of the parameter's shape. A shard is returned as it is.
  at::Tensor cut(const at::Tensor& tensor, const TensorType& parameter) const;
  // Rebuilds the whole tensor from the replicas' shards. The call is collective.
  at::Tensor join(const at::Tensor& shard, const TensorType& parameter) const;

  // Calls `step` while the optimizer's parameters are this replica's shards, and then receives those of the other
  // replicas. The call is collective.
  void step(const ModelTensors& model, torch::optim::Optimizer& optimizer, absl::FunctionRef<void()> step) const;

 private:
  std::pair<int64_t, int64_t> range(int64_t elements, int replica) const;
  at::Tensor view(const at::Tensor& dense, int replica) const;
  // The tensors have one dtype, and one all-gather fills them all.
  void exchange(std::span<const at::Tensor> bucket) const;

  Group& replicas_;
  at::Device device_;
  int64_t bucket_bytes_;
};

}  // namespace pipewright
