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

  // See Mesh::lay_out. There must be no plan yet, so that every rank still holds every parameter.
  void lay_out(proto::Config resolved);

  Mesh& mesh() const { return mesh_; }
  // Returns nothing unless the optimizer's state is sharded.
  const std::optional<OptimizerShards>& shards() const { return shards_; }

  const std::shared_ptr<ModelTensors>& tensors() const { return tensors_; }
  const Placement& placement() const { return placement_; }
  const Parts& parts() const { return parts_; }
  // Returns whether this rank's part of the parameter counts in a sum over Mesh::model_copy.
  bool is_counted_here(int parameter) const;
  // Until there is a plan, everything is where the program has put it.
  PipelineRank pipeline_rank() const;
  WeightCopies& copies() const { return copies_; }

  // Under bf16 or fp16, these parameters get fp32 masters if they have 16 bits. All ranks must name the same ones.
  void make_masters(const std::vector<bool>& trainable);
  bool has_mixed_precision() const { return mesh_.config().bf16() || mesh_.config().fp16(); }

  int64_t bucket_bytes() const { return static_cast<int64_t>(mesh_.config().bucket_cap_mb() * (1 << 20)); }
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
  // Fills a deferred tensor of optimizer state on the ranks that hold `parameter` under the final plan: now, or when
  // that is adopted. If `is_elementwise`, it is then cut.
  void fill_with(int parameter, const at::Tensor& tensor, bool is_elementwise);

  // Optimizer state has one number for each element, of the whole parameter or of what this rank updates. These take
  // either, and give the latter or the former. `whole_state` is collective within the partition.
  bool cuts_state(int parameter) const { return shards_ || parts_.is_cut(parameter); }
  at::Tensor own_state(int parameter, const at::Tensor& state) const;
  at::Tensor whole_state(int parameter, const at::Tensor& state) const;

  // Replicas change their buffers apart from each other. All ranks must note the same ones.
  void note_changed_buffer(int buffer);
  bool buffers_differ() const { return !differing_buffers_.empty(); }
  // Gives every replica the changed buffers of replica 0. The call is collective.
  void align_buffers();

 private:
  void connect_shards();

  Mesh& mesh_;
  std::shared_ptr<torch::nn::Module> module_;
  std::shared_ptr<ModelTensors> tensors_;
  std::optional<OptimizerShards> shards_;

  mutable WeightCopies copies_;
  Placement placement_;
  Parts parts_;
  std::optional<proto::Plan> plan_;
  std::vector<std::tuple<int, at::Tensor, bool>> unfilled_;  // These are the arguments of fill_with.
  std::set<int> differing_buffers_;
};

}  // namespace pipewright
