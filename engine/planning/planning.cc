#include "engine/planning/planning.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/planning/calibration.h"
#include "engine/planning/report_dir.h"
#include "engine/planning/trace.h"
#include "engine/runtime/trial.h"
#include "engine/transport/collectives.h"
#include "ir/printer.h"
#include "partitioner/planner.h"
#include "passes/pipeline.h"

namespace pipewright {
namespace {

// These costs are for the nominal core that computed_cost assumes.
constexpr double kRecordSecondsPerNode = 2e-6;
constexpr double kUpdateSecondsPerByte = 1 / 15e9;
constexpr double kUpdateSecondsPerTensor = 3e-6;

// Returns the type in which the rank will hold a parameter while it trains.
TensorType held_type(const ParameterStore& store, int parameter) {
  TensorType type = TensorType::of(store.tensors()->parameters()[parameter].tensor);
  if (store.has_mixed_precision() && type.requires_grad) type.dtype = widened(type.dtype);
  return type;
}

void add_precision_costs(const ParameterStore& store, const Graph& graph, proto::Trace& trace) {
  std::vector<std::set<at::ScalarType>> dtypes(trace.parameters_size());
  for (const Value& value : graph.values) {
    if (value.source == Value::Source::kParameter) dtypes[value.index].insert(value.type.dtype);
  }
  for (int i = 0; proto::Trace::Parameter& parameter : *trace.mutable_parameters()) {
    const TensorType held = held_type(store, i);
    const auto bytes_in = [&](at::ScalarType dtype) {
      return held.numel() * static_cast<int64_t>(c10::elementSize(dtype));
    };
    // A 16-bit parameter's gradient is there in its own dtype too.
    int64_t bytes = held.bytes() * (is_16_bit(held.dtype) && parameter.trainable() ? 2 : 1);
    for (const at::ScalarType dtype : dtypes[i++]) bytes += dtype != held.dtype ? bytes_in(dtype) : 0;
    parameter.set_copy_bytes(bytes - parameter.bytes());
    parameter.set_wider_gradient_bytes(bytes_in(widened(held.dtype)) - parameter.bytes());
  }
}

void add_update_costs(const ParameterStore& store, const Optimizers& optimizers, bool timed, proto::Trace& trace) {
  std::vector<std::optional<int>> states(trace.parameters_size(), optimizers.empty() ? std::optional(2) : std::nullopt);
  for (const torch::optim::Optimizer& optimizer : optimizers) {
    for (size_t i = 0; const auto* options : options_by_parameter(*store.tensors(), optimizer)) {
      if (options != nullptr) states[i] = states[i].value_or(0) + state_tensors(*options);
      ++i;
    }
  }
  int64_t all = 0;
  for (const proto::Trace::Parameter& parameter : trace.parameters()) all += 4 * parameter.bytes();
  const double rate = timed
                          ? measure_update(all / store.mesh().layout().partitions(), store.mesh().device().for_trials())
                          : kUpdateSecondsPerByte;
  for (size_t i = 0; proto::Trace::Parameter& parameter : *trace.mutable_parameters()) {
    const int64_t bytes = held_type(store, static_cast<int>(i)).bytes();
    if (const std::optional<int> count = states[i++]; count && parameter.trainable()) {
      parameter.set_optimizer_bytes(*count * bytes);
      parameter.set_update_seconds(kUpdateSecondsPerTensor + rate * static_cast<double>((2 + *count) * bytes));
    }
  }
}

// Times follow the share of live rows, on average over the microbatches with this graph. Memory does not, since a later
// batch may have no dead rows.
void discount_dead_rows(const Graph& graph, const Graph* as_run, std::span<const Microbatch> microbatches,
                        proto::Trace& trace) {
  for (int index = 0; const Node& node : graph.nodes) {
    proto::Trace::Operator& op = *trace.mutable_operators(index++);
    if (!node.kernel || node.kernel->live_rows_of.empty()) continue;
    double live = 0;
    double all = 0;
    for (const Microbatch& microbatch : microbatches) {
      if (microbatch.graph.get() != as_run) continue;
      for (const ValueId value : node.kernel->live_rows_of) {
        const TensorType& type = graph.type(value);
        const auto rows = microbatch.live_rows.lists.find(value);
        live += static_cast<double>(rows != microbatch.live_rows.lists.end() ? rows->second.numel() * type.sizes.back()
                                                                             : type.numel());
        all += static_cast<double>(type.numel());
      }
    }
    op.set_forward_seconds(op.forward_seconds() * live / all);
    op.set_backward_input_seconds(op.backward_input_seconds() * live / all);
    op.set_backward_weight_seconds(op.backward_weight_seconds() * live / all);
  }
}

const Microbatch& largest_of(const PlanRequest& request) {
  return *std::ranges::max_element(request.microbatches, {}, size_of);
}

// A kernel may use the parameters of several layers, which the config's pins or stages would keep apart. The plan is
// then made for a graph without such kernels. It serves the fused one too, in which the parameters travel to their
// kernel.
std::optional<Graph> with_room_to_cut(const ParameterStore& store, const Graph& fused, const Graph& recorded) {
  const proto::Config& config = store.mesh().config();
  const auto no_costs = [](std::span<const Node* const> distinct) { return std::vector<Cost>(distinct.size()); };
  if (can_cut_as_asked(make_trace(fused, *store.tensors(), no_costs), config)) return std::nullopt;
  std::vector<NamedRule> rules = rules_of(config);
  std::erase_if(rules, [](const NamedRule& rule) { return rule.name == kProjections || rule.name == kRowPrograms; });
  return run_passes(recorded, {rules});
}

proto::Trace trace_of(const ParameterStore& store, const PlanRequest& request, bool timed) {
  const Microbatch& microbatch = largest_of(request);
  const Graph& recorded = request.as_recorded.at(microbatch.graph.get());
  // If every label of the first batch is masked, little may be live; later batches will need it all.
  const bool is_partial = microbatch.lacks_term || recorded.results().empty();
  const std::optional<Graph> finer = is_partial ? std::nullopt : with_room_to_cut(store, *microbatch.graph, recorded);
  const Graph& graph = is_partial ? recorded : finer ? *finer : *microbatch.graph;
  const TrialSubject subject{graph, microbatch.known, microbatch.random, *store.tensors(),
                             store.mesh().device().for_trials()};
  const GeneratorGuard generator;
  const bool costs_matter = store.mesh().config().plan_file().empty() || !store.mesh().config().report_dir().empty();
  proto::Trace trace = make_trace(graph, *store.tensors(), [&](std::span<const Node* const> distinct) {
    return costs_matter ? try_nodes(subject, distinct, timed) : std::vector<Cost>(distinct.size());
  });
  discount_dead_rows(graph, microbatch.graph.get(), request.microbatches, trace);
  add_precision_costs(store, graph, trace);
  add_update_costs(store, request.optimizers, timed, trace);
  trace.set_known_bytes(known_bytes(request.microbatches) / std::ssize(request.microbatches));
  trace.set_record_seconds(kRecordSecondsPerNode * static_cast<double>(recorded.nodes.size()));
  trace.set_microbatches(request.all_microbatches);
  trace.set_forwards_first(request.forwards_first);
  trace.set_loss_bytes(request.loss_bytes);
  trace.set_depends_on_microbatches(request.depends_on_microbatches);
  return trace;
}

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

proto::Plan agree_on_plan(const ParameterStore& store, const PlanRequest& request) {
  Job& job = store.mesh().job();
  const int planner = store.mesh().layout().rank_of(0, request.largest_replica);
  const auto on_rank = [&](int rank, auto work) {
    Claim claim = store.mesh().claim(request.call);
    job.rank() == rank ? agree_after(job, claim, work) : agree(job, claim);
  };

  const bool timed = store.mesh().config().trace_execution_times();
  proto::Trace trace;
  if (timed) job.abort_on_error([&] { measure_links(job, store.mesh().device(), trace); });
  // Ranks on one machine share its caches, its memory and perhaps its cores, so they are timed while all are at work.
  const bool traces = job.rank() == planner || (timed && !request.microbatches.empty());
  on_rank(traces ? job.rank() : planner, [&] { trace.MergeFrom(trace_of(store, request, timed)); });
  if (timed)
    job.abort_on_error([&] { scale_to_slowest(job, store.mesh().replica() == request.largest_replica, trace); });

  // The trace is written before planning, which may fail, so that `pipewright plan` can then try other clusters.
  const bool reports = !store.mesh().config().report_dir().empty();
  if (reports) {
    broadcast_message(job, trace, planner);
    const auto text_of = [&](bool optimized) {
      return job.abort_on_error([&] {
        if (job.rank() != planner) return broadcast(job.world(), {}, planner);
        const Graph& graph = *largest_of(request).graph;
        return broadcast(job.world(), to_string(optimized ? graph : request.as_recorded.at(&graph), *store.tensors()),
                         planner);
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
    plan =
        make_plan(trace, config,
                  {job.size(), job.machines(), store.mesh().device().memory_bytes(), request.call != Call::kEvalStep});
  });
  broadcast_message(job, plan, planner);
  if (reports) on_rank(0, [&] { report_plan(store.mesh().config(), plan); });
  return plan;
}

}  // namespace pipewright
