#include "partitioner/planner.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "partitioner/costs.h"
#include "partitioner/dataflow.h"
#include "partitioner/layout.h"
#include "partitioner/pins.h"
#include "partitioner/stages.h"
#include "pipewright/error.h"
#include "scheduler/generators.h"
#include "scheduler/messages.h"

namespace pipewright {
namespace {

void check_model_fills(const proto::Trace& trace, int partitions, int ranks) {
  const int anchors = static_cast<int>(anchors_of(trace).size());
  const int most = std::max(anchors, 1);
  if (partitions <= most) return;
  int divisor = most;
  while (ranks % divisor != 0) --divisor;
  throw Error(absl::StrFormat(
      "partitions=%d is more than the model can fill: each partition needs an operator that uses a parameter, and the "
      "step has %d, so at most %d will work. Run partitions=%d on fewer ranks, or keep all %d with "
      "partitions=%d,ddp=true.",
      partitions, anchors, most, most, ranks, divisor));
}

// Gives each use of a parameter the stage of its operator. An ordinal that the trace skips goes with the use before it.
void place_uses(const proto::Trace& trace, std::span<const int> stage_of_operator, proto::Plan& plan) {
  for (int op = 0; op < trace.operators_size(); ++op) {
    const int stage = stage_of_operator[op];
    for (const proto::Trace::Use& use : trace.operators(op).uses()) {
      auto& stages = *plan.mutable_parameters(use.parameter())->mutable_stages();
      if (stages.empty()) stages.Add(stage);
      const int last = *stages.rbegin();
      if (stage == last) continue;
      while (stages.size() < use.ordinal()) stages.Add(last);
      stages.Add(stage);
    }
  }
}

// A parameter without a use goes to its pin, or else joins the nearest in the order of registration that has a stage.
void place_unused(const Pins& pins, proto::Plan& plan) {
  std::vector<int> placed;
  for (int parameter = 0; parameter < plan.parameters_size(); ++parameter) {
    auto& stages = *plan.mutable_parameters(parameter)->mutable_stages();
    if (const std::optional<int> pin = pins.of_parameter(parameter); pin && stages.empty()) stages.Add(*pin);
    if (!stages.empty()) placed.push_back(parameter);
  }
  for (int parameter = 0; parameter < plan.parameters_size(); ++parameter) {
    if (!plan.parameters(parameter).stages().empty()) continue;
    auto nearest = std::ranges::lower_bound(placed, parameter);
    if (nearest != placed.begin() && (nearest == placed.end() || parameter - nearest[-1] <= *nearest - parameter)) {
      --nearest;
    }
    plan.mutable_parameters(parameter)->add_stages(placed.empty() ? 0 : plan.parameters(*nearest).stages(0));
  }
}

}  // namespace

proto::Plan make_plan(const proto::Trace& trace, const proto::Config& resolved, const Cluster& cluster) {
  const int ranks = cluster.ranks;
  const Layout layout(resolved, ranks);
  check_model_fills(trace, layout.partitions(), ranks);
  const Pins pins(trace, resolved);

  proto::Plan plan;
  plan.set_partitions(layout.partitions());
  plan.set_replicas(layout.replicas());
  plan.set_pipeline(resolved.pipeline());
  plan.set_microbatches(resolved.microbatches());
  plan.set_active_microbatches(resolved.active_microbatches());
  for (int partition = 0; partition < layout.partitions(); ++partition) plan.add_stages()->set_partition(partition);
  for (const proto::Trace::Parameter& traced : trace.parameters()) {
    proto::Plan::Parameter& parameter = *plan.add_parameters();
    *parameter.mutable_names() = traced.names();
    parameter.set_bytes(traced.bytes());
  }

  std::vector<int> stage_of_operator(trace.operators_size());
  if (layout.partitions() > 1) {
    stage_of_operator = resolved.auto_partition()
                            ? search_stages(trace, resolved, pins, microbatches_in_flight(plan, plan.microbatches()))
                            : follow_pins(trace, resolved, pins);
  }
  place_uses(trace, stage_of_operator, plan);
  place_unused(pins, plan);
  describe_stages(trace, plan);
  return plan;
}

Schedule make_schedule(const proto::Plan& plan, std::span<const Link> links, int microbatches, bool backward) {
  std::vector<Workload::Stage> stages;
  for (const proto::Plan::Stage& stage : plan.stages()) {
    stages.push_back(
        {stage.partition(), stage.forward_seconds(), stage.backward_input_seconds(), stage.backward_weight_seconds()});
  }
  const Workload workload(plan.partitions(), std::move(stages), links, microbatches);
  return add_messages(workload, backward ? order_training(workload, microbatches_in_flight(plan, microbatches))
                                         : order_forwards(workload));
}

}  // namespace pipewright
