// Where one rank runs a model's stages, and how tensors leave from there.
#pragma once

#include <map>

#include "engine/transport/job.h"
#include "proto/config.pb.h"

namespace pipewright {

// Sets `device` and `trace_device`, if they are not. An Error if they ask for a GPU and there is none.
void choose_devices(proto::Config& config);

class RankDevice {
 public:
  // Collective. Local ranks take the GPUs in turn.
  RankDevice(Job& job, const proto::Config& config);

  at::Device get() const { return device_; }
  at::Device for_trials() const { return trials_on_cpu_ ? at::kCPU : device_; }
  // The least that any rank has for itself.
  int64_t memory_bytes() const { return memory_bytes_; }
  // The GPU's fusions that gave a wrong result on some rank, and why; see check_fusions.
  const std::map<std::string, std::string>& faulty_fusions() const { return faulty_fusions_; }

  // For tensors on the device; see Job::group. NCCL cannot serve ranks that share a GPU, so then it is Gloo.
  Group& group(Job::Purpose purpose, const std::vector<int>& ranks) const;

 private:
  Job& job_;
  at::Device device_ = at::kCPU;
  bool trials_on_cpu_;
  bool any_gpu_is_shared_ = false;
  int64_t memory_bytes_;
  std::map<std::string, std::string> faulty_fusions_;
};

// A known value on the device, with its strides. It does not wait for the device. Numbers stay on the CPU.
at::Tensor upload(const at::Tensor& known, at::Device device);

}  // namespace pipewright
