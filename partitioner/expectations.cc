#include "partitioner/expectations.h"

#include <absl/strings/str_format.h>

#include <map>
#include <utility>
#include <vector>

namespace pipewright {
namespace {

// A link that the plan did not see is taken to be free.
Workload workload_with(const proto::Plan& plan, std::span<const Link> links, int microbatches) {
  std::vector<Workload::Stage> stages;
  for (const proto::Plan::Stage& stage : plan.stages()) {
    const proto::Plan::Footprint& bytes = stage.bytes();
    stages.push_back({stage.partition(),
                      stage.forward_seconds(),
                      stage.backward_input_seconds(),
                      stage.backward_weight_seconds(),
                      {bytes.forward(), bytes.kept(), bytes.backward(), bytes.backward_input(), bytes.weight_kept(),
                       bytes.backward_weight()}});
  }
  std::map<Link, const proto::Plan::Link*> planned;
  for (const proto::Plan::Link& link : plan.links()) planned[{link.from(), link.to()}] = &link;
  std::vector<Workload::Transfer> transfers;
  for (const Link link : links) {
    const proto::Plan::Link& costs = planned.contains(link) ? *planned[link] : proto::Plan::Link::default_instance();
    transfers.push_back(
        {link, {costs.value_seconds(), costs.value_bytes()}, {costs.gradient_seconds(), costs.gradient_bytes()}});
  }
  return {plan.partitions(), std::move(stages), std::move(transfers), microbatches};
}

}  // namespace

double step_seconds(const proto::Plan& plan) {
  const proto::Plan::Seconds& seconds = plan.seconds();
  return seconds.record() + seconds.pipeline() + seconds.reduce() + seconds.update();
}

int ranks_of(const proto::Plan& plan) {
  return plan.partitions() * plan.replicas() * std::max(plan.tensor_parallel_degree(), 1);
}

double throughput(const proto::Plan& plan, double seconds) {
  return seconds > 0 ? (plan.tokens() > 0 ? plan.tokens() : plan.rows()) / seconds / ranks_of(plan) : 0;
}

std::string describe_throughput(const proto::Plan& plan, double seconds) {
  const double rate = throughput(plan, seconds);
  if (rate == 0) return "";
  return absl::StrFormat("%.*f %s a second on each rank", rate < 100 ? 1 : 0, rate,
                         plan.tokens() > 0 ? "tokens" : "rows");
}

double share_of_peak(const proto::Plan& plan, double seconds) {
  const double possible = plan.peak_flops_per_second() * ranks_of(plan) * seconds;
  return possible > 0 ? plan.flops() / possible : 0;
}

int64_t peak_bytes(const proto::Plan::Memory& memory) {
  return memory.parameters() + memory.gradients() + memory.optimizer() + memory.known() + memory.activations();
}

int fullest_partition(const proto::Plan& plan) {
  return std::ranges::max_element(plan.memory(), {}, peak_bytes) - plan.memory().begin();
}

int64_t highest_peak(const proto::Plan& plan) { return peak_bytes(plan.memory(fullest_partition(plan))); }

Workload workload_of(const proto::Plan& plan) {
  std::vector<Link> links;
  for (const proto::Plan::Link& link : plan.links()) links.push_back({link.from(), link.to()});
  return workload_with(plan, links, plan.microbatches());
}

ScheduleOptions schedule_options(const proto::Plan& plan) {
  return {plan.forward_only() ? Order::kForwardsOnly : order_of(plan.pipeline()), plan.active_microbatches()};
}

Schedule make_schedule(const proto::Plan& plan, std::span<const Link> links, int microbatches, bool backward) {
  return generate(workload_with(plan, links, microbatches),
                  {backward ? order_of(plan.pipeline()) : Order::kForwardsOnly, plan.active_microbatches()});
}

Order order_of(proto::Config::Pipeline pipeline) {
  if (pipeline == proto::Config::SIMPLE) return Order::kSimple;
  return pipeline == proto::Config::ZERO_BUBBLE ? Order::kZeroBubble : Order::kInterleaved;
}

}  // namespace pipewright
