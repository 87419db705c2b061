#include "partitioner/plan_message.h"

#include <algorithm>

#include "partitioner/names.h"
#include "partitioner/prices.h"
#include "proto/files.h"

namespace pipewright {
namespace {

void add_stages(const Found& found, proto::Plan& plan) {
  for (int index = 0; index < found.candidate.stages(); ++index) {
    const Workload::Stage& costs = found.estimate.workload.stage(index);
    proto::Plan::Stage& stage = *plan.add_stages();
    stage.set_partition(costs.rank);
    stage.set_forward_seconds(costs.forward);
    stage.set_backward_input_seconds(costs.backward_input);
    stage.set_backward_weight_seconds(costs.backward_weight);
    stage.set_parameter_bytes(found.estimate.stage_holdings[index].parameters);
    set_keeps(stage, found.candidate.keeps[index]);
    proto::Plan::Footprint& bytes = *stage.mutable_bytes();
    bytes.set_forward(costs.bytes.forward);
    bytes.set_kept(costs.bytes.kept);
    bytes.set_backward(costs.bytes.backward);
    bytes.set_backward_input(costs.bytes.backward_input);
    bytes.set_weight_kept(costs.bytes.weight_kept);
    bytes.set_backward_weight(costs.bytes.backward_weight);
  }
  for (const auto& [ends, values, gradients] : found.estimate.workload.transfers()) {
    proto::Plan::Link& link = *plan.add_links();
    link.set_from(ends.from);
    link.set_to(ends.to);
    link.set_value_bytes(values.bytes);
    link.set_value_seconds(values.seconds);
    link.set_gradient_bytes(gradients.bytes);
    link.set_gradient_seconds(gradients.seconds);
  }
}

void add_memory(const Estimate& estimate, proto::Plan& plan) {
  for (size_t partition = 0; partition < estimate.holdings.size(); ++partition) {
    proto::Plan::Memory& memory = *plan.add_memory();
    memory.set_parameters(estimate.holdings[partition].parameters);
    memory.set_gradients(estimate.holdings[partition].gradients);
    memory.set_optimizer(estimate.holdings[partition].optimizer);
    memory.set_known(estimate.known_bytes);
    memory.set_activations(estimate.activation_bytes[partition]);
  }
}

void add_modules(const proto::Trace& trace, const Chain& chain, const std::vector<int>& stage_of, proto::Plan& plan) {
  std::vector<int> latest_user(trace.parameters_size(), -1);
  for (int piece = 0; piece < std::ssize(chain.anchors); ++piece) {
    const proto::Trace::Operator& op = trace.operators(chain.anchors[piece]);
    const int stage = stage_of[piece];
    // A head that is tied to the embedding goes by the embedding's name, which would read as a step backwards.
    const bool tied = stage_of[chain.homes[op.uses(0).parameter()].value()] < stage;
    auto& modules = *plan.mutable_stages(stage)->mutable_modules();
    if (modules.empty() || modules.rbegin()->path() != module_of(trace, op)) {
      modules.Add()->set_path(module_of(trace, op));
      modules.rbegin()->set_tied(tied);
    }
    proto::Plan::Module& module = *modules.rbegin();
    module.set_seconds(module.seconds() + chain.pieces[piece].work.seconds());
    for (const proto::Trace::Use& use : op.uses()) {
      if (std::exchange(latest_user[use.parameter()], stage) == stage) continue;
      module.set_parameter_bytes(module.parameter_bytes() + trace.parameters(use.parameter()).bytes());
    }
  }
}

// Gives each use of a parameter the stage of its operator. An ordinal that the trace skips goes with the use before it.
void add_parameters(const proto::Trace& trace, const Pins& pins, const Chain& chain, const std::vector<int>& stage_of,
                    proto::Plan& plan) {
  for (const proto::Trace::Parameter& traced : trace.parameters()) {
    proto::Plan::Parameter& parameter = *plan.add_parameters();
    *parameter.mutable_names() = traced.names();
    parameter.set_bytes(traced.bytes());
  }
  std::vector<std::pair<int, int>> anchors;
  for (int piece = 0; piece < std::ssize(chain.anchors); ++piece) anchors.emplace_back(chain.anchors[piece], piece);
  std::ranges::sort(anchors);
  for (const auto [op, piece] : anchors) {
    for (const proto::Trace::Use& use : trace.operators(op).uses()) {
      auto& stages = *plan.mutable_parameters(use.parameter())->mutable_stages();
      if (stages.empty()) stages.Add(stage_of[piece]);
      const int last = *stages.rbegin();
      if (stage_of[piece] == last) continue;
      while (stages.size() < use.ordinal()) stages.Add(last);
      stages.Add(stage_of[piece]);
    }
  }
  // The first stages are on the partitions of their own numbers.
  for (int index = 0; index < plan.parameters_size(); ++index) {
    if (!plan.parameters(index).stages().empty()) continue;
    const std::optional<int> home = chain.homes[index];
    plan.mutable_parameters(index)->add_stages(home ? stage_of[*home] : pins.of_parameter(index).value());
  }
}

}  // namespace

void set_work(proto::Plan& plan, const proto::Trace& trace) {
  plan.set_rates(describe_rates(trace));
  if (trace.rows() == 0) return;
  const auto rows = static_cast<double>(trace.rows());
  plan.set_rows(trace.batch_rows() > 0 ? static_cast<double>(trace.batch_rows())
                                       : rows * plan.microbatches() * plan.replicas());
  plan.set_tokens(static_cast<double>(trace.tokens()) * plan.rows() / rows);
  plan.set_flops(trace.flops() * plan.rows() / rows);
  for (const proto::Hardware::Peak& peak : trace.hardware().peaks()) {
    if (peak.dtype() == trace.dtype()) plan.set_peak_flops_per_second(peak.flops_per_second());
  }
}

proto::Plan to_message(const proto::Trace& trace, const Pins& pins, const Chain& chain, const Found& found) {
  const auto& [candidate, estimate] = found;
  proto::Plan plan;
  plan.set_format(proto::kPlanFormat);
  plan.set_partitions(estimate.workload.ranks());
  plan.set_pipeline(candidate.pipeline);
  plan.set_microbatches(estimate.workload.microbatches());
  plan.set_active_microbatches(candidate.active_microbatches);
  plan.set_forward_only(estimate.options.order == Order::kForwardsOnly);
  plan.set_forwards_first(estimate.forwards_first);
  *plan.mutable_seconds() = estimate.seconds;
  add_stages(found, plan);
  add_memory(estimate, plan);

  std::vector<int> stage_of;
  for (int stage = 0; stage < candidate.stages(); ++stage) stage_of.resize(candidate.cuts[stage + 1], stage);
  add_modules(trace, chain, stage_of, plan);
  add_parameters(trace, pins, chain, stage_of, plan);
  return plan;
}

}  // namespace pipewright
