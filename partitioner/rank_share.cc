#include "partitioner/rank_share.h"

#include <absl/strings/str_format.h>

#include <algorithm>

#include "partitioner/fabric.h"
#include "partitioner/prices.h"
#include "pipewright/error.h"
#include "proto/limits.h"

namespace pipewright {
namespace {

using proto::Trace;

// The function is given an operator's own figures, and then each of its Recomputed messages.
template <class Change>
void for_figures(Trace::Operator& op, Change change) {
  change(op);
  if (op.has_keeping_products()) change(*op.mutable_keeping_products());
  if (op.has_keeping_region_inputs()) change(*op.mutable_keeping_region_inputs());
}

double number(int64_t count) { return static_cast<double>(count); }

// The operators wait for the collectives of their tensor-parallel ranks.
void add_exchanges(Trace& trace, const Ring& ring) {
  for (Trace::Operator& op : *trace.mutable_operators()) {
    op.set_forward_seconds(op.forward_seconds() + ring.pass(number(op.forward_exchanged_bytes())).seconds);
    op.set_backward_input_seconds(op.backward_input_seconds() +
                                  ring.pass(number(op.backward_exchanged_bytes())).seconds);
  }
}

// An operator's weights are gathered while those since the last one with weights compute. A forward holds its weights
// and the next ones. A backward holds its weights, their gradients, and the pieces of those that arrive.
void add_gathers(Trace& trace, const Ring& ring) {
  double forward = 0;
  double backward = 0;
  for (Trace::Operator& op : *trace.mutable_operators()) {
    int64_t weights = 0;
    int64_t gradients = 0;
    for (const Trace::Use& use : op.uses()) {
      const Trace::Parameter& parameter = trace.parameters(use.parameter());
      if (parameter.stays_unsharded()) continue;
      weights += parameter.cast_bytes() > 0 ? parameter.cast_bytes() : parameter.bytes();
      gradients += parameter.trainable() ? parameter.bytes() + parameter.wider_gradient_bytes() : 0;
    }
    const double forward_delay = ring.pass(number(weights)).delay(forward);
    const double backward_delay = ring.pass(number(weights + gradients)).delay(backward);
    if (weights > 0) forward = backward = 0;
    forward += op.forward_seconds();
    backward += op.backward_input_seconds() + op.backward_weight_seconds();
    op.set_forward_seconds(op.forward_seconds() + forward_delay);
    op.set_backward_input_seconds(op.backward_input_seconds() + backward_delay);
    for_figures(op, [&](auto& figures) {
      figures.set_forward_scratch_bytes(figures.forward_scratch_bytes() + 2 * weights);
      figures.set_backward_scratch_bytes(figures.backward_scratch_bytes() + weights + 2 * gradients);
    });
  }
}

void divide_state(Trace::Parameter& parameter, int shards) {
  parameter.set_optimizer_bytes(parameter.optimizer_bytes() / shards);
  parameter.set_update_seconds(parameter.update_seconds() / shards);
}

// A shard is cast as it is gathered, so it has no lasting copy.
void shard(Trace::Parameter& parameter, int shards) {
  parameter.set_bytes(parameter.bytes() / shards);
  parameter.set_copy_bytes(std::max<int64_t>(parameter.copy_bytes() - parameter.cast_bytes(), 0) / shards);
  parameter.set_wider_gradient_bytes(parameter.wider_gradient_bytes() / shards);
  divide_state(parameter, shards);
}

// Each copy updates a part of the parameter, and they then gather the whole.
void shard_state(Trace::Parameter& parameter, Ring copies) {
  if (parameter.update_seconds() == 0) return;
  divide_state(parameter, copies.ranks);
  copies.link.clear_latency_seconds();  // A whole bucket of parameters pays it once.
  const int64_t bytes = parameter.bytes() + parameter.wider_gradient_bytes();
  parameter.set_update_seconds(parameter.update_seconds() + copies.pass(number(bytes)).seconds);
}

// One part of the state is being updated, the next is arriving, and the last is leaving.
void offload_state(Trace::Parameter& parameter, double seconds_per_byte) {
  parameter.set_update_seconds(
      std::max(parameter.update_seconds(), seconds_per_byte * number(parameter.optimizer_bytes())));
  parameter.set_optimizer_bytes(3 * parameter.optimizer_bytes() / proto::kOffloadedParts);
}

// An activation is on the device only around the operator that keeps it, and so are a few that come back ahead. If the
// copies take longer than the computing, they set its pace.
void offload_activations(Trace& trace, double seconds_per_byte) {
  double copying = 0;
  double forward = 0;
  double backward = 0;
  for (const Trace::Operator& op : trace.operators()) {
    copying += seconds_per_byte * number(op.kept_bytes());
    forward += op.forward_seconds();
    backward += op.backward_input_seconds() + op.backward_weight_seconds();
  }
  for (Trace::Operator& op : *trace.mutable_operators()) {
    const double share = copying > 0 ? seconds_per_byte * number(op.kept_bytes()) / copying : 0;
    op.set_forward_seconds(op.forward_seconds() + share * std::max(copying - forward, 0.0));
    op.set_backward_input_seconds(op.backward_input_seconds() + share * std::max(copying - backward, 0.0));
    for_figures(op, [](auto& figures) {
      figures.set_forward_scratch_bytes(figures.forward_scratch_bytes() + 2 * figures.kept_bytes());
      figures.set_backward_scratch_bytes(figures.backward_scratch_bytes() +
                                         (1 + proto::kLoadedAhead) * figures.kept_bytes());
      figures.set_kept_bytes(0);
    });
  }
}

}  // namespace

Trace share_of_rank(Trace trace, const proto::Config& resolved, const Cluster& cluster) {
  const Fabric fabric(trace, resolved, cluster);
  const Layout& layout = fabric.layout();
  if (const int traced = std::max(trace.tensor_parallel_degree(), 1); traced != layout.tensor_ranks()) {
    throw Error(absl::StrFormat(
        "the trace is for tensor_parallel_degree=%d, and the config has %d. Record a trace under that config.", traced,
        layout.tensor_ranks()));
  }
  const bool on_gpu = resolved.device() == proto::Config::GPU;
  const double host_rate = hardware_of(trace).host_bytes_per_second();
  const double host_seconds_per_byte = host_rate > 0 ? 1 / host_rate : 0;
  const Ring copies = fabric.copies({{0}});

  add_exchanges(trace, fabric.tensor_ranks());
  if (layout.shards() > 1) add_gathers(trace, fabric.sharers());
  for (Trace::Parameter& parameter : *trace.mutable_parameters()) {
    if (layout.shards() > 1 && !parameter.stays_unsharded()) shard(parameter, layout.shards());
    if (resolved.shard_optimizer_state()) shard_state(parameter, copies);
    if (on_gpu && resolved.offload_optimizer()) offload_state(parameter, host_seconds_per_byte);
  }
  if (on_gpu && resolved.offload_activations()) offload_activations(trace, host_seconds_per_byte);
  if (resolved.static_mode()) trace.set_record_seconds(trace.record_seconds() / resolved.microbatches());
  return trace;
}

void set_degrees(proto::Plan& plan, const proto::Config& resolved, int ranks) {
  const Layout layout(resolved, ranks);
  plan.set_replicas(layout.replicas());
  if (layout.tensor_ranks() > 1) plan.set_tensor_parallel_degree(layout.tensor_ranks());
  if (layout.shards() > 1) plan.set_sharded_data_parallel_degree(layout.shards());
}

}  // namespace pipewright
