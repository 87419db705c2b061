// The store holds a module as this rank has it: which parameters live here, under which plan, and on which device.
#pragma once

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "engine/device/mesh.h"
#include "engine/parameters/optimizer_shards.h"
#include "engine/parameters/pipeline_rank.h"
#include "pipewright/step.h"
#include "proto/plan.pb.h"

namespace pipewright {

class ParameterStore {
 public:
  // The call is collective, and gives every rank the parameters and buffers of rank 0. The ranks must have agreed on
  // the module; see agree_on_model.
  ParameterStore(Mesh& mesh, std::shared_ptr<torch::nn::Module> module, std::shared_ptr<ModelTensors> tensors);

  Mesh& mesh() const { return mesh_; }
  // Returns nothing unless the optimizer's state is sharded.
  const std::optional<OptimizerShards>& shards() const { return shards_; }

  const std::shared_ptr<ModelTensors>& tensors() const { return tensors_; }
  const Placement& placement() const { return placement_; }
  // Until there is a plan, everything is where the program has put it.
  PipelineRank pipeline_rank() const;
  WeightCopies& copies() const { return copies_; }

  // Under bf16 or fp16, these parameters get fp32 masters if they have 16 bits. All ranks must name the same ones.
  void make_masters(const std::vector<bool>& trainable);
  bool has_mixed_precision() const { return mesh_.config().bf16() || mesh_.config().fp16(); }

  // Returns the bytes of the parameters, their copies and the buffers that are here.
  int64_t bytes() const;
  const std::optional<proto::Plan>& plan() const { return plan_; }
  // Returns whether there is a plan that was made for training. Such a plan replaces one made for evaluation.
  bool plan_is_final() const { return plan_ && !plan_->forward_only(); }

  // Call before a step, on all ranks. A parameter that has another shape now gets rank 0's contents. Once it
  // has been spread or trained, that is too late, and the claim fails.
  void take_up_resizing(Claim& claim, bool has_trained);

  // Moves each parameter to the partitions that `plan` names, and frees it elsewhere; see relocate. The call is
  // collective.
  void adopt(proto::Plan plan, const Optimizers& optimizers);
  // Fills a deferred tensor on the ranks that hold `parameter` under the final plan: now, or when that is adopted.
  void fill_with(int parameter, const at::Tensor& tensor);

  // Replicas change their buffers apart from each other. All ranks must note the same ones.
  void note_changed_buffer(int buffer);
  bool buffers_differ() const { return !differing_buffers_.empty(); }
  // Gives every replica the changed buffers of replica 0. The call is collective.
  void align_buffers();

 private:
  Mesh& mesh_;
  std::shared_ptr<torch::nn::Module> module_;
  std::shared_ptr<ModelTensors> tensors_;
  std::optional<OptimizerShards> shards_;

  mutable WeightCopies copies_;
  Placement placement_;
  std::optional<proto::Plan> plan_;
  std::multimap<int, at::Tensor> unfilled_;  // The key is the parameter.
  std::set<int> differing_buffers_;
};

}  // namespace pipewright
