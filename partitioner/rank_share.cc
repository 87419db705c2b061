#include "partitioner/rank_share.h"

#include <absl/strings/str_format.h>

#include <algorithm>

#include "partitioner/layout.h"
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

// A forward holds its weights and those that are gathered ahead. A backward holds its weights, their gradients, and the
// pieces of those that arrive.
void add_gathers(Trace& trace) {
  constexpr double kAssumedBytesPerSecond = 3e9;
  const double rate = trace.has_within_machine() ? trace.within_machine().bytes_per_second() : kAssumedBytesPerSecond;
  for (Trace::Operator& op : *trace.mutable_operators()) {
    int64_t weights = 0;
    int64_t gradients = 0;
    for (const Trace::Use& use : op.uses()) {
      const Trace::Parameter& parameter = trace.parameters(use.parameter());
      if (parameter.stays_unsharded()) continue;
      weights += parameter.bytes();
      gradients += parameter.trainable() ? parameter.bytes() + parameter.wider_gradient_bytes() : 0;
    }
    op.set_forward_seconds(op.forward_seconds() + static_cast<double>(weights) / rate);
    op.set_backward_input_seconds(op.backward_input_seconds() + static_cast<double>(weights + gradients) / rate);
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

void shard(Trace::Parameter& parameter, int shards) {
  parameter.set_bytes(parameter.bytes() / shards);
  parameter.set_copy_bytes(parameter.copy_bytes() / shards);
  parameter.set_wider_gradient_bytes(parameter.wider_gradient_bytes() / shards);
  divide_state(parameter, shards);
}

// An activation is on the device only around the operator that keeps it, and so are a few that come back ahead.
void offload_activations(Trace::Operator& op) {
  for_figures(op, [](auto& figures) {
    figures.set_forward_scratch_bytes(figures.forward_scratch_bytes() + 2 * figures.kept_bytes());
    figures.set_backward_scratch_bytes(figures.backward_scratch_bytes() +
                                       (1 + proto::kLoadedAhead) * figures.kept_bytes());
    figures.set_kept_bytes(0);
  });
}

}  // namespace

Trace share_of_rank(Trace trace, const proto::Config& resolved, int ranks) {
  const Layout layout(resolved, ranks);
  if (const int traced = std::max(trace.tensor_parallel_degree(), 1); traced != layout.tensor_ranks()) {
    throw Error(absl::StrFormat(
        "the trace is for tensor_parallel_degree=%d, and the config has %d. Record a trace under that config.", traced,
        layout.tensor_ranks()));
  }
  const bool on_gpu = resolved.device() == proto::Config::GPU;
  if (layout.shards() > 1) add_gathers(trace);
  for (Trace::Parameter& parameter : *trace.mutable_parameters()) {
    if (!parameter.stays_unsharded()) shard(parameter, layout.shards());
    if (resolved.shard_optimizer_state()) divide_state(parameter, layout.replicas() / layout.shards());
    // One part of the state is being updated, the next is arriving, and the last is leaving.
    if (on_gpu && resolved.offload_optimizer())
      parameter.set_optimizer_bytes(3 * parameter.optimizer_bytes() / proto::kOffloadedParts);
  }
  if (on_gpu && resolved.offload_activations()) std::ranges::for_each(*trace.mutable_operators(), offload_activations);
  return trace;
}

void set_degrees(proto::Plan& plan, const proto::Config& resolved, int ranks) {
  const Layout layout(resolved, ranks);
  plan.set_replicas(layout.replicas());
  if (layout.tensor_ranks() > 1) plan.set_tensor_parallel_degree(layout.tensor_ranks());
  if (layout.shards() > 1) plan.set_sharded_data_parallel_degree(layout.shards());
}

}  // namespace pipewright
