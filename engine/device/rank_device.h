// A RankDevice is the device on which one rank runs a model's stages. It also provides the groups for tensors there.
#pragma once

#include <map>
#include <optional>

#include "engine/transport/job.h"
#include "partitioner/cluster.h"
#include "proto/config.pb.h"
#include "proto/hardware.pb.h"

namespace pipewright {

// Sets `device` and `trace_device` if they are unset. Throws an Error if they ask for a GPU and there is none.
void choose_devices(proto::Config& config);

// Returns the profile that the config names, or nothing. Throws an Error if that is not one for the config's `device`.
std::optional<proto::Hardware> named_hardware(const proto::Config& config);

class RankDevice {
 public:
  // The call is collective. The GPU is the one that choose_gpu gives.
  RankDevice(Job& job, const proto::Config& config);

  at::Device get() const { return device_; }
  at::Device for_trials() const { return trials_on_cpu_ ? at::kCPU : device_; }
  // Its memory is the least that any rank has for itself.
  const Cluster& cluster() const { return cluster_; }
  // Returns the profile that the config names, or else the one for this device.
  const proto::Hardware& hardware() const { return hardware_; }
  // Returns the GPU's fusions that gave a wrong result on some rank, each with the reason; see check_fusions.
  const std::map<std::string, std::string>& faulty_fusions() const { return faulty_fusions_; }

  // Returns a group for tensors on the device; see Job::group. It uses Gloo if ranks share a GPU, since NCCL cannot.
  Group& group(Job::Purpose purpose, const std::vector<int>& ranks) const;

 private:
  Job& job_;
  at::Device device_ = at::kCPU;
  bool trials_on_cpu_;
  bool any_gpu_is_shared_ = false;
  Cluster cluster_;
  proto::Hardware hardware_;
  std::map<std::string, std::string> faulty_fusions_;
};

}  // namespace pipewright
