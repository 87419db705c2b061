// A mesh is the job as one model sees it: a grid of replicas, partitions and tensor-parallel ranks, this rank's place
// and device in that grid, and the groups along its axes.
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

  // Under layout=auto, the ranks form one pipeline until this gives them their layout. The call is collective.
  void lay_out(proto::Config resolved);
  bool awaits_layout() const { return config_.layout() == proto::Config::Layout::AUTO; }

  // A program that has left the layout to the planner sees one replica, and the engine deals out its batch.
  bool hides_replicas() const { return hides_replicas_; }
  int visible_replica() const { return hides_replicas_ ? 0 : replica(); }
  int visible_replicas() const { return hides_replicas_ ? 1 : layout_.replicas(); }

  Job& job() const { return *job_; }
  const proto::Config& config() const { return config_; }
  const RankDevice& device() const { return *device_; }
  const Layout& layout() const { return layout_; }
  int partition() const { return place_.partition; }
  int replica() const { return place_.replica; }
  int tensor_rank() const { return place_.tensor_rank; }
  RandomKey seed() const { return {config_.seed()}; }
  void set_seed(RandomKey seed) { config_.set_seed(seed.value); }

  // The members of each of these differ from this rank along one axis. `sharers` are the replicas that shard the
  // weights with this one. `links`, `shards` and `tensor_ranks` take tensors on the device, and the others CPU tensors.
  Group& pipeline() const { return *pipeline_; }
  Group& links() const { return *links_; }
  Group& replicas() const { return *replicas_; }
  Group& sharers() const { return *sharers_; }
  Group& shards() const { return *shards_; }
  Group& tensor_ranks() const { return *tensor_ranks_; }
  // These are all ranks that have this one's batch, and all that hold one copy of the model together with this one.
  Group& whole_replica() const { return *whole_replica_; }
  Group& model_copy() const { return *model_copy_; }

  // Starts this model's claim to make a call. From here on the job's timeout is this model's. If a save in the
  // background has failed, the claim holds that failure.
  Claim claim(Call call) const;

  // Rank 0 prints the message the first time that this is called with its topic.
  void warn_once(const std::string& topic, const std::string& message);

 private:
  void connect();

  std::shared_ptr<Job> job_;
  proto::Config config_;
  Layout layout_;
  Place place_;
  int model_number_;
  bool hides_replicas_;
  std::optional<RankDevice> device_;
  Group* pipeline_ = nullptr;
  Group* links_ = nullptr;
  Group* replicas_ = nullptr;
  Group* tensor_ranks_ = nullptr;
  Group* sharers_ = nullptr;
  Group* shards_ = nullptr;
  Group* whole_replica_ = nullptr;
  Group* model_copy_ = nullptr;
  std::set<std::string> warned_;
};

}  // namespace pipewright
