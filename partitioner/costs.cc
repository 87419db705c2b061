#include "partitioner/costs.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "partitioner/dataflow.h"
#include "partitioner/names.h"
#include "partitioner/placement.h"
#include "scheduler/generators.h"

namespace pipewright {
namespace {

// An assumed speed between two ranks. Each end is charged for the whole transfer.
constexpr double kBytesPerSecond = 1e9;
// The Cost of the whole model, and the most that one cut can cost however little the model computes.
constexpr double kWhole = 0x1p32;
constexpr double kWidestCut = 0x1p56;

// A trainable parameter brings a gradient and the optimizer's two moments.
int64_t state_bytes(const proto::Trace::Parameter& parameter) {
  return parameter.bytes() * (parameter.trainable() ? 4 : 1);
}

double seconds(const proto::Trace::Operator& op) {
  return op.forward_seconds() + op.backward_input_seconds() + op.backward_weight_seconds();
}

// The cost of a second and of a byte.
struct Prices {
  double second;
  double byte;
};

Prices prices_of(const proto::Trace& trace, std::span<const int> in_flight, double memory_weight) {
  const double mean_in_flight = std::accumulate(in_flight.begin(), in_flight.end(), 0.0) / in_flight.size();
  double time = 0;
  double bytes = 0;
  std::vector<bool> counted(trace.parameters_size());
  for (const proto::Trace::Operator& op : trace.operators()) {
    time += seconds(op);
    bytes += op.kept_bytes() * mean_in_flight;
    for (const proto::Trace::Use& use : op.uses()) {
      if (!counted[use.parameter()]) bytes += state_bytes(trace.parameters(use.parameter()));
      counted[use.parameter()] = true;
    }
  }
  return {kWhole * (1 - memory_weight) / std::max(time, 1e-9), kWhole * memory_weight / std::max(bytes, 1.0)};
}

// By group: the bytes, out and back, of the values that an earlier group produces and this or a later one reads.
std::vector<int64_t> crossing_bytes(const proto::Trace& trace, std::span<const int> group_of, int groups) {
  std::vector<int64_t> bytes(groups + 1);
  std::vector<int> carried_to(trace.values_size());  // by value: the last group that has it so far
  for (int op = 0; op < trace.operators_size(); ++op) {
    const int group = group_of[op];
    for (const int input : trace.operators(op).inputs()) {
      if (carried_to[input] >= group) continue;
      const int64_t size = trace.values(input).bytes() * (trace.values(input).has_gradient() ? 2 : 1);
      bytes[carried_to[input] + 1] += size;
      bytes[group + 1] -= size;
      carried_to[input] = group;
    }
    for (const int output : trace.operators(op).outputs()) carried_to[output] = group;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

}  // namespace

std::vector<int> microbatches_in_flight(const proto::Plan& plan, int microbatches) {
  if (plan.pipeline() == proto::Config::SIMPLE) return std::vector<int>(plan.stages_size(), microbatches);
  return one_forward_one_backward(plan.stages_size(), std::min(plan.active_microbatches(), microbatches));
}

std::vector<Group> weigh_groups(const proto::Trace& trace, std::span<const int> anchors, std::span<const int> in_flight,
                                double memory_weight) {
  const int size = static_cast<int>(anchors.size());
  std::vector<int> group_of(trace.operators_size());
  for (int group = 0; group < size; ++group) group_of[anchors[group]] = group;
  group_of = max_over_ancestors(trace, std::move(group_of));

  const Prices prices = prices_of(trace, in_flight, memory_weight);
  // No group is quite free, so that a model without costs is still cut evenly.
  std::vector<Group> groups(size, Group{.work = 1});
  for (int op = 0; op < trace.operators_size(); ++op) {
    groups[group_of[op]].work += std::llround(prices.second * seconds(trace.operators(op)));
    groups[group_of[op]].kept += std::llround(prices.byte * trace.operators(op).kept_bytes());
  }

  const std::vector<int64_t> crossing = crossing_bytes(trace, group_of, size);
  std::vector<int> last_user(trace.parameters_size(), -1);
  for (int group = 0; group < size; ++group) {
    groups[group].cut = std::llround(std::min(prices.second * crossing[group] / kBytesPerSecond, kWidestCut));
    for (const proto::Trace::Use& use : trace.operators(anchors[group]).uses()) {
      const Cost cost = std::llround(prices.byte * state_bytes(trace.parameters(use.parameter())));
      const int previous = std::exchange(last_user[use.parameter()], group);
      if (previous < 0) {
        groups[group].work += cost;
      } else if (previous < group && cost > 0) {
        groups[group].repeats.push_back({previous, cost});
      }
    }
  }
  return groups;
}

void describe_stages(const proto::Trace& trace, proto::Plan& plan) {
  const Placement placement(plan);
  std::vector<int> stage_of_value(trace.values_size());
  std::vector<int> input_stages;
  std::vector<ParameterUse> uses;
  for (const proto::Trace::Operator& op : trace.operators()) {
    input_stages.clear();
    uses.clear();
    for (const int input : op.inputs()) input_stages.push_back(stage_of_value[input]);
    for (const proto::Trace::Use& use : op.uses()) uses.push_back({use.parameter(), use.ordinal()});
    const int index = placement.assign(input_stages, uses);
    for (const int output : op.outputs()) stage_of_value[output] = index;

    proto::Plan::Stage& stage = *plan.mutable_stages(index);
    stage.set_forward_seconds(stage.forward_seconds() + op.forward_seconds());
    stage.set_backward_input_seconds(stage.backward_input_seconds() + op.backward_input_seconds());
    stage.set_backward_weight_seconds(stage.backward_weight_seconds() + op.backward_weight_seconds());
    stage.set_kept_bytes(stage.kept_bytes() + op.kept_bytes());
    if (uses.empty()) continue;
    // A head that is tied to the embedding goes by the embedding's name, which would read as a step backwards.
    const bool tied = plan.parameters(uses.front().parameter).stages(0) < index;
    stage.set_last_module(absl::StrCat(module_of(trace, op), tied ? " (tied)" : ""));
    if (stage.first_module().empty()) stage.set_first_module(stage.last_module());
  }

  for (int parameter = 0; parameter < trace.parameters_size(); ++parameter) {
    const auto& stages = plan.parameters(parameter).stages();
    for (const int index : std::set(stages.begin(), stages.end())) {
      proto::Plan::Stage& stage = *plan.mutable_stages(index);
      stage.set_parameter_bytes(stage.parameter_bytes() + trace.parameters(parameter).bytes());
      stage.set_state_bytes(stage.state_bytes() + state_bytes(trace.parameters(parameter)));
    }
  }
}

}  // namespace pipewright
