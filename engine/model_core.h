// A module as one rank holds it: who is who, and which parameters live here.
#pragma once

#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "engine/device/rank_device.h"
#include "engine/execution/executor.h"
#include "engine/transport/agreement.h"
#include "engine/transport/job.h"
#include "engine/update/shares.h"
#include "partitioner/layout.h"
#include "partitioner/placement.h"
#include "pipewright/step.h"
#include "proto/config.pb.h"
#include "proto/plan.pb.h"
#include "tracer/model_tensors.h"
#include "tracer/random.h"

namespace pipewright {

class ModelCore {
 public:
  // Collective. Gives every rank the parameters, buffers and seed of rank 0.
  static ModelCore create(std::shared_ptr<Job> job, std::shared_ptr<torch::nn::Module> module,
                          const proto::Config& config);

  Job& job() const { return *job_; }
  const proto::Config& config() const { return config_; }
  const RankDevice& device() const { return *device_; }
  std::span<const NamedRule> rules() const { return rules_; }
  const Layout& layout() const { return layout_; }
  int partition() const { return layout_.partition_of(job_->rank()); }
  int replica() const { return layout_.replica_of(job_->rank()); }
  RandomKey seed() const { return {config_.seed()}; }
  void set_seed(RandomKey seed) { config_.set_seed(seed.value); }
  // What the step function runs under, if the config asks for mixed precision.
  std::optional<at::ScalarType> autocast() const;

  // This replica's ranks, by partition; and this partition's ranks, by replica.
  Group& pipeline() const { return *pipeline_; }
  Group& replicas() const { return *replicas_; }
  // Nothing unless the optimizer's state is sharded.
  const std::optional<Shares>& shares() const { return shares_; }

  const std::shared_ptr<ModelTensors>& tensors() const { return tensors_; }
  const Placement& placement() const { return placement_; }
  // Until there is a plan, everything is on the CPU.
  Site site() const {
    return {*tensors_, placement_, *pipeline_, plan_ ? device().get() : at::kCPU, plan_ ? *links_ : *pipeline_};
  }
  const std::optional<proto::Plan>& plan() const { return plan_; }
  // Whether there is one that was made for training. One made for evaluation gives way to that.
  bool plan_is_final() const { return plan_ && !plan_->forward_only(); }

  // The start of this model's claim to make a call. From here on the job's timeout is this model's. If a save in
  // the background has failed, the claim holds that failure.
  Claim claim(Call call) const;

  // Call before a step, on all ranks. A parameter that has another shape now gets rank 0's contents. Once it
  // has been spread or trained, that is too late, and the claim fails.
  void take_up_resizing(Claim& claim, bool has_trained);

  // Collective. Moves each parameter to the partitions that `plan` names, and frees it elsewhere; see relocate.
  void adopt(proto::Plan plan, const Optimizers& optimizers);
  // Fills a deferred tensor on the ranks that hold `parameter` under the final plan: now, or when that is adopted.
  void fill_with(int parameter, const at::Tensor& tensor);

  // Replicas change their buffers apart from each other. All ranks must note the same ones.
  void note_changed_buffer(int buffer);
  bool buffers_differ() const { return !differing_buffers_.empty(); }
  // Collective. Gives every replica those of replica 0.
  void align_buffers();

  // Says it on rank 0, the first time that it is called with this topic.
  void warn_once(const std::string& topic, const std::string& message);

 private:
  ModelCore(std::shared_ptr<Job> job, std::shared_ptr<torch::nn::Module> module, std::shared_ptr<ModelTensors> tensors,
            proto::Config resolved);
  void copy_from_rank_zero();

  std::shared_ptr<Job> job_;
  std::shared_ptr<torch::nn::Module> module_;
  std::shared_ptr<ModelTensors> tensors_;
  proto::Config config_;
  std::vector<NamedRule> rules_;
  Layout layout_;
  int number_;
  std::optional<RankDevice> device_;
  Group* links_ = nullptr;
  Group* pipeline_ = nullptr;
  Group* replicas_ = nullptr;
  std::optional<Shares> shares_;

  Placement placement_;
  std::optional<proto::Plan> plan_;
  std::multimap<int, at::Tensor> unfilled_;  // by parameter
  std::set<int> differing_buffers_;
  std::set<std::string> warned_;
};

}  // namespace pipewright
