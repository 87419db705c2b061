#include "engine/device/rank_device.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include <nlohmann/json.hpp>

#include "engine/device/accelerator.h"
#include "engine/device/gpu_choice.h"
#include "engine/memory/device_memory.h"
#include "engine/transport/collectives.h"
#include "kernels/gpu_checks.h"
#include "proto/profiles.h"
#include "tensors/tensor_type.h"

namespace pipewright {

void choose_devices(proto::Config& config) {
  using proto::Config;
  const Accelerator* accelerator = Accelerator::get();
  const auto has_gpu = [&] { return accelerator != nullptr && accelerator->count() > 0; };
  if (!config.has_device()) config.set_device(has_gpu() ? Config::GPU : Config::CPU);
  if (!config.has_trace_device()) config.set_trace_device(config.device());
  if (config.device() == Config::GPU && !has_gpu()) {
    throw Error(accelerator == nullptr ? "config: device=gpu, but this Pipewright was built without CUDA. Build it "
                                         "with `make cuda`, or set device=cpu."
                                       : "config: device=gpu, but this process sees no GPU. Check nvidia-smi and "
                                         "CUDA_VISIBLE_DEVICES, or set device=cpu.");
  }
  if (config.device() == Config::CPU && config.trace_device() == Config::GPU) {
    throw Error(
        "config: trace_device=gpu, but the stages run on the CPU, for want of a GPU or under device=cpu. Remove it.");
  }
}

std::optional<proto::Hardware> named_hardware(const proto::Config& config) {
  if (config.hardware().empty()) return std::nullopt;
  proto::Hardware hardware = proto::find_hardware(config.hardware());
  if (!config.has_device() || hardware.device() == config.device()) return hardware;
  throw Error(absl::StrCat("config: hardware=", config.hardware(), " is the profile of a ",
                           proto::Config::Device_Name(hardware.device()), ", but the stages run on a ",
                           proto::Config::Device_Name(config.device()),
                           ". Remove it. To plan for other hardware, use `trace` and `pipewright plan`."));
}

RankDevice::RankDevice(Job& job, const proto::Config& config)
    : job_(job),
      trials_on_cpu_(config.trace_device() == proto::Config::CPU),
      cluster_{job.size(), job.machines(), device_memory_bytes() / job.most_ranks_on_a_machine()},
      hardware_(named_hardware(config).value_or(proto::nominal_core())) {
  if (config.device() == proto::Config::CPU) return;
  Accelerator& accelerator = *Accelerator::get();
  const int index = choose_gpu(job).value();
  device_ = accelerator.open(index);
  static const std::map<std::string, std::string> own_faults = kernels::check_gpu_kernels(device_);
  const Accelerator::Gpu own = accelerator.describe(index);
  const std::string gpu = absl::StrCat(own.name, " (", own.identity, ")");

  std::vector<nlohmann::json> all;
  std::vector<std::string> gpus;
  std::map<std::string, int> sharers;
  for (const std::string& text :
       all_gather(job.world(), nlohmann::json{{"gpu", gpu}, {"bytes", own.bytes}, {"faults", own_faults}}.dump())) {
    ++sharers[gpus.emplace_back(all.emplace_back(nlohmann::json::parse(text))["gpu"].get<std::string>())];
  }
  const std::optional<std::string> warning = warning_of_shared_gpus(gpus);
  any_gpu_is_shared_ = warning.has_value();
  if (warning && job.rank() == 0) {
    TORCH_WARN_ONCE("Pipewright: ", *warning);
  }

  if (config.hardware().empty()) hardware_ = proto::hardware_of_gpu(own.name);
  cluster_.uses_nccl = !any_gpu_is_shared_;
  cluster_.memory_bytes = INT64_MAX;
  for (const nlohmann::json& rank : all) {
    const int64_t share = rank["bytes"].get<int64_t>() / sharers[rank["gpu"]];
    cluster_.memory_bytes = std::min(cluster_.memory_bytes, share);
    faulty_fusions_.merge(rank["faults"].get<std::map<std::string, std::string>>());
  }
}

Group& RankDevice::group(Job::Purpose purpose, const std::vector<int>& ranks) const {
  if (device_.is_cpu() || any_gpu_is_shared_) return job_.group(purpose, ranks);
  return job_.group(purpose, ranks, "gpu",
                    [&](auto&&... arguments) { return Accelerator::get()->make_group(arguments..., device_); });
}

}  // namespace pipewright
