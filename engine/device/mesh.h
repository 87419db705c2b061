// A mesh is the job as one model sees it: a grid of partitions by replicas, this rank's place and device in that grid,
// and the groups along its two axes.
#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>

#include "engine/device/rank_device.h"
#include "engine/transport/agreement.h"
#include "engine/transport/job.h"
#include "partitioner/layout.h"
#include "proto/config.pb.h"
#include "tensors/random.h"

namespace pipewright {

class Mesh {
 public:
  // The call is collective. The ranks must have agreed on the resolved config, and all get the seed of rank 0.
  Mesh(std::shared_ptr<Job> job, proto::Config resolved);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;

  Job& job() const { return *job_; }
  const proto::Config& config() const { return config_; }
  const RankDevice& device() const { return *device_; }
  const Layout& layout() const { return layout_; }
  int partition() const { return layout_.partition_of(job_->rank()); }
  int replica() const { return layout_.replica_of(job_->rank()); }
  RandomKey seed() const { return {config_.seed()}; }
  void set_seed(RandomKey seed) { config_.set_seed(seed.value); }

  // `pipeline` holds this replica's ranks in the order of partitions, and `links` is the same for tensors on the
  // device. `replicas` holds this partition's ranks in the order of replicas.
  Group& pipeline() const { return *pipeline_; }
  Group& links() const { return *links_; }
  Group& replicas() const { return *replicas_; }

  // Starts this model's claim to make a call. From here on the job's timeout is this model's. If a save in the
  // background has failed, the claim holds that failure.
  Claim claim(Call call) const;

  // Rank 0 prints the message the first time that this is called with its topic.
  void warn_once(const std::string& topic, const std::string& message);

 private:
  std::shared_ptr<Job> job_;
  proto::Config config_;
  Layout layout_;
  int model_number_;
  std::optional<RankDevice> device_;
  Group* pipeline_ = nullptr;
  Group* links_ = nullptr;
  Group* replicas_ = nullptr;
  std::set<std::string> warned_;
};

}  // namespace pipewright
