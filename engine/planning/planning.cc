#include "engine/planning/planning.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "engine/planning/calibration.h"
#include "engine/planning/report_dir.h"
#include "engine/planning/step_trace.h"
#include "engine/transport/collectives.h"
#include "ir/printer.h"
#include "partitioner/planner.h"

namespace pipewright {
namespace {

// Scales the trace's times to the slowest rank, which sets the pace because ranks wait for each other. The call is
// collective. `counts` is true on the ranks that traced the same graph.
void scale_to_slowest(Job& job, bool counts, proto::Trace& trace) {
  double own = 0;
  for (const proto::Trace::Operator& op : trace.operators()) {
    own += op.forward_seconds() + op.backward_input_seconds() + op.backward_weight_seconds();
  }
  const at::Tensor all = at::empty({job.size(), 1}, at::kDouble);
  job.world().all_gather(all, at::full({1}, counts ? own : 0, at::kDouble))();
  const double factor = own > 0 ? all.max().item<double>() / own : 1;
  for (proto::Trace::Operator& op : *trace.mutable_operators()) {
    op.set_forward_seconds(factor * op.forward_seconds());
    op.set_backward_input_seconds(factor * op.backward_input_seconds());
    op.set_backward_weight_seconds(factor * op.backward_weight_seconds());
  }
}

template <class Message>
void broadcast_message(Job& job, Message& message, int from) {
  ABSL_CHECK(message.ParseFromString(
      job.abort_on_error([&] { return broadcast(job.world(), message.SerializeAsString(), from); })));
}

}  // namespace

proto::Plan agree_on_plan(const ParameterStore& store, const PlanRequest& request, Call call, int largest_replica) {
  Job& job = store.mesh().job();
  const int planner = store.mesh().layout().rank_of({.replica = largest_replica});
  const auto on_rank = [&](int rank, auto work) {
    Claim claim = store.mesh().claim(call);
    if (job.rank() == rank) claim.attempt(work);
    agree(job, claim);
  };

  const bool timed = store.mesh().config().trace_execution_times();
  proto::Trace trace;
  if (timed) job.abort_on_error([&] { measure_links(job, store.mesh().device(), trace); });
  // Ranks on one machine share its caches, its memory and perhaps its cores, so they are timed while all are at work.
  const bool traces = job.rank() == planner || (timed && !request.microbatches.empty());
  Subject subject;
  on_rank(traces ? job.rank() : planner, [&] {
    const proto::Config& config = store.mesh().config();
    const RankDevice& own = store.mesh().device();
    const bool costs_matter = config.plan_file().empty() || !config.report_dir().empty();
    subject = subject_of(request, config, store.mesh().layout().tensor_ranks());
    trace.MergeFrom(
        trace_of(request, subject,
                 {config, own.hardware(), costs_matter ? std::optional(own.for_trials()) : std::nullopt, timed}));
  });
  if (timed) job.abort_on_error([&] { scale_to_slowest(job, store.mesh().replica() == largest_replica, trace); });

  // The trace is written before planning, which may fail, so that `pipewright plan` can then try other clusters.
  const bool reports = !store.mesh().config().report_dir().empty();
  if (reports) {
    broadcast_message(job, trace, planner);
    const auto text_of = [&](bool optimized) {
      return job.abort_on_error([&] {
        if (job.rank() != planner) return broadcast(job.world(), {}, planner);
        const Graph& graph = optimized ? subject.graph : request.largest_as_recorded();
        return broadcast(job.world(), to_string(graph, *store.tensors()), planner);
      });
    };
    const std::string recorded = text_of(false);
    const std::string optimized = text_of(true);
    on_rank(0, [&] {
      report_graphs(store.mesh().config(), recorded, optimized);
      report_trace(store.mesh().config(), trace);
    });
  }
  proto::Plan plan;
  on_rank(planner, [&] {
    proto::Config config = store.mesh().config();
    config.set_microbatches(static_cast<int>(request.microbatches.size()));
    Cluster cluster = store.mesh().device().cluster();
    cluster.training = call != Call::kEvalStep;
    plan = make_plan(trace, config, cluster);
    add_splits(subject, plan);
  });
  broadcast_message(job, plan, planner);
  if (reports) on_rank(0, [&] { report_plan(store.mesh().config(), plan); });
  return plan;
}

}  // namespace pipewright
