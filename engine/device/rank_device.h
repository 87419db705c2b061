// A RankDevice is the device on which one rank runs a model's stages. It also provides the groups for tensors there.
#pragma once

#include <map>

#include "engine/transport/job.h"
#include "proto/config.pb.h"

namespace pipewright {

// Sets `device` and `trace_device` if they are unset. Throws an Error if they ask for a GPU and there is none.
void choose_devices(proto::Config& config);

class RankDevice {
 public:
  // The call is collective. The GPU is the one that choose_gpu gives.
  RankDevice(Job& job, const proto::Config& config);

  at::Device get() const { return device_; }
  at::Device for_trials() const { return trials_on_cpu_ ? at::kCPU : device_; }
  // Returns the least memory that any rank has for itself.
  int64_t memory_bytes() const { return memory_bytes_; }
  // Returns the GPU's fusions that gave a wrong result on some rank, each with the reason; see check_fusions.
  const std::map<std::string, std::string>& faulty_fusions() const { return faulty_fusions_; }

  // Returns a group for tensors on the device; see Job::group. It uses Gloo if ranks share a GPU, since NCCL cannot.
  Group& group(Job::Purpose purpose, const std::vector<int>& ranks) const;

 private:
  Job& job_;
  at::Device device_ = at::kCPU;
  bool trials_on_cpu_;
  bool any_gpu_is_shared_ = false;
  int64_t memory_bytes_;
  std::map<std::string, std::string> faulty_fusions_;
};

}  // namespace pipewright
