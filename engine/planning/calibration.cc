#include "engine/planning/calibration.h"

#include <ATen/ATen.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <array>
#include <ctime>

#include "engine/device/meters.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/transport/collectives.h"

namespace pipewright {
namespace {

// Returns the median time of a few runs, after one run to warm up.
template <class Work>
double median_seconds(at::Device device, Work work) {
  work();
  std::array<double, 5> samples{};
  for (double& sample : samples) {
    const Stopwatch watch(device);
    work();
    sample = watch.seconds();
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

proto::Hardware::Link measure_link(Job& job, const RankDevice& own, int first, int second) {
  constexpr int64_t kBytes = 4 << 20;
  Group& world = job.world();
  const at::Device device = own.get();
  Group* pair =
      job.rank() == first || job.rank() == second ? &own.group(Job::Purpose::kControl, {first, second}) : nullptr;
  const auto one_way = [&](int64_t bytes) {
    const at::Tensor tensor = at::zeros({bytes}, at::device(device).dtype(at::kByte));
    return median_seconds(device,
                          [&] {
                            for (const int from : {0, 1})
                              (pair->rank() == from ? pair->send(tensor, 1 - from) : pair->receive(tensor, from))();
                          }) /
           2;
  };
  proto::Hardware::Link link;
  if (pair != nullptr) {
    pair->connect(1 - pair->rank());
    link.set_latency_seconds(one_way(1));
    const std::clock_t cpu_before = std::clock();
    const Stopwatch watch;
    link.set_bytes_per_second(kBytes / one_way(kBytes));
    const double busy = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC / watch.seconds();
    link.set_busy_share(device.is_cpu() ? std::min(busy, 1.0) : 0);
  }
  ABSL_CHECK(link.ParseFromString(broadcast(world, link.SerializeAsString(), first)));
  return link;
}

}  // namespace

void measure_links(Job& job, const RankDevice& own, proto::Trace& trace) {
  const std::vector<int>& machines = job.machines();
  for (int rank = 1; rank < job.size(); ++rank) {
    const auto neighbour = static_cast<int>(std::ranges::find(machines, machines[rank]) - machines.begin());
    if (neighbour < rank && !trace.has_within_machine())
      *trace.mutable_within_machine() = measure_link(job, own, neighbour, rank);
    if (machines[rank] != machines[0] && !trace.has_between_machines())
      *trace.mutable_between_machines() = measure_link(job, own, 0, rank);
  }
}

double measure_update(int64_t bytes, at::Device device) {
  constexpr int64_t kTensors = 4;
  const int64_t elements = std::clamp<int64_t>(bytes / kTensors / 4, 1 << 12, 1 << 23);
  const at::Tensor weights = at::ones({elements}, at::device(device).dtype(at::kFloat)).requires_grad_();
  weights.mutable_grad() = at::ones_like(weights);
  torch::optim::AdamW optimizer(std::vector{weights});
  return median_seconds(device, [&] { step_optimizer(optimizer); }) / static_cast<double>(kTensors * weights.nbytes());
}

}  // namespace pipewright
