#include "engine/planning.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <numeric>

#include "engine/execution/trial.h"
#include "engine/rates.h"
#include "engine/reporter.h"
#include "engine/transport/exchange.h"
#include "engine/update/optimizer_state.h"
#include "engine/update/optimizer_step.h"
#include "partitioner/planner.h"
#include "tracer/trace.h"

namespace pipewright {
namespace {

// Those of the nominal core of computed_cost.
constexpr double kRecordSecondsPerNode = 2e-6;
constexpr double kUpdateSecondsPerByte = 1 / 15e9;
constexpr double kUpdateSecondsPerTensor = 3e-6;

void add_update_costs(const ModelCore& core, const Optimizers& optimizers, bool timed, proto::Trace& trace) {
  std::vector<std::optional<int>> states(trace.parameters_size(), optimizers.empty() ? std::optional(2) : std::nullopt);
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    for (size_t i = 0; const auto* options : options_by_parameter(*core.tensors(), optimizer)) {
      if (options != nullptr) states[i] = states[i].value_or(0) + state_tensors(*options);
      ++i;
    }
  }
  int64_t all = 0;
  for (const proto::Trace::Parameter& parameter : trace.parameters()) all += 4 * parameter.bytes();
  const double rate =
      timed ? measure_update(all / core.layout().partitions(), core.device().for_trials()) : kUpdateSecondsPerByte;
  for (size_t i = 0; proto::Trace::Parameter& parameter : *trace.mutable_parameters()) {
    if (const std::optional<int> count = states[i++]; count && parameter.trainable()) {
      parameter.set_optimizer_bytes(*count * parameter.bytes());
      parameter.set_update_seconds(kUpdateSecondsPerTensor +
                                   rate * static_cast<double>((2 + *count) * parameter.bytes()));
    }
  }
}

proto::Trace trace_of(const ModelCore& core, const PlanRequest& request, bool timed) {
  const Microbatch& microbatch = *std::ranges::max_element(request.step.microbatches, {}, size_of);
  const Program& program = *microbatch.program;
  // If every label of the first batch is masked, nothing is live; later batches will need it all.
  std::vector<int> nodes = program.live;
  if (program.graph.loss_terms.empty() && program.graph.outputs.empty()) {
    nodes.resize(program.graph.nodes.size());
    std::iota(nodes.begin(), nodes.end(), 0);
  }
  const GeneratorGuard generator;
  const bool costs_matter = core.config().plan_file().empty() || !core.config().report_dir().empty();
  proto::Trace trace = make_trace(program.graph, nodes, *core.tensors(), [&](std::span<const Node* const> distinct) {
    return costs_matter ? try_nodes(microbatch, distinct, timed, core.device().for_trials())
                        : std::vector<Cost>(distinct.size());
  });
  add_update_costs(core, request.optimizers, timed, trace);
  trace.set_known_bytes(known_bytes(request.step.microbatches) / std::ssize(request.step.microbatches));
  trace.set_record_seconds(kRecordSecondsPerNode * static_cast<double>(program.graph.nodes.size()));
  trace.set_microbatches(request.totals.microbatches);
  return trace;
}

// Collective. Ranks wait for each other, so the slowest sets the pace. `counts` on those that traced the same graph.
void scale_to_slowest(Job& job, bool counts, proto::Trace& trace) {
  double own = 0;
  for (const proto::Trace::Operator& op : trace.operators()) {
    own += op.forward_seconds() + op.backward_input_seconds() + op.backward_weight_seconds();
  }
  const at::Tensor all = at::empty({job.size(), 1}, at::kDouble);
  job.world().gather(all, at::full({1}, counts ? own : 0, at::kDouble))();
  const double factor = own > 0 ? all.max().item<double>() / own : 1;
  for (proto::Trace::Operator& op : *trace.mutable_operators()) {
    op.set_forward_seconds(factor * op.forward_seconds());
    op.set_backward_input_seconds(factor * op.backward_input_seconds());
    op.set_backward_weight_seconds(factor * op.backward_weight_seconds());
  }
}

template <class Message>
void broadcast_message(Job& job, Message& message, int from) {
  ABSL_CHECK(
      message.ParseFromString(job.or_end([&] { return broadcast(job.world(), message.SerializeAsString(), from); })));
}

}  // namespace

proto::Plan agree_on_plan(const ModelCore& core, const PlanRequest& request) {
  Job& job = core.job();
  const int planner = core.layout().rank_of(0, request.totals.largest);
  const auto on_rank = [&](int rank, auto work) {
    Claim claim = core.claim(request.call);
    job.rank() == rank ? agree_after(job, claim, work) : agree(job, claim);
  };

  const bool timed = core.config().trace_execution_times();
  proto::Trace trace;
  if (timed) job.or_end([&] { measure_links(job, core.device(), trace); });
  // Ranks on one machine share its caches, its memory and perhaps its cores, so they are timed while all are at work.
  const bool traces = job.rank() == planner || (timed && !request.step.microbatches.empty());
  on_rank(traces ? job.rank() : planner, [&] { trace.MergeFrom(trace_of(core, request, timed)); });
  if (timed) job.or_end([&] { scale_to_slowest(job, core.replica() == request.totals.largest, trace); });

  // Before planning, which may fail: `pipewright plan` can then try other clusters.
  const bool reports = !core.config().report_dir().empty();
  if (reports) {
    broadcast_message(job, trace, planner);
    on_rank(0, [&] { report_trace(core.config(), trace); });
  }
  proto::Plan plan;
  on_rank(planner, [&] {
    proto::Config config = core.config();
    config.set_microbatches(static_cast<int>(request.step.microbatches.size()));
    plan = make_plan(trace, config,
                     {job.size(), job.machines(), core.device().memory_bytes(), request.call != Call::kEvalStep});
  });
  broadcast_message(job, plan, planner);
  if (reports) on_rank(0, [&] { report_plan(core.config(), plan); });
  return plan;
}

}  // namespace pipewright
