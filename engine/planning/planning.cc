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
#include "passes/split_choice.h"
#include "passes/tensor_parallel.h"

namespace pipewright {
namespace {

// These costs are for the nominal core that computed_cost assumes.
constexpr double kRecordSecondsPerNode = 2e-6;
constexpr double kUpdateSecondsPerByte = 1 / 15e9;
constexpr double kUpdateSecondsPerTensor = 3e-6;

// A Subject is the graph that the plan is made for, as the first tensor-parallel rank would run it.
struct Subject {
  Graph graph;
  std::vector<SplitChoice> choices;  // This is empty without tensor parallelism.
};

// Returns the type of that rank's part of a parameter, as the program gave it or as the rank will hold it to train.
TensorType part_of(const Subject& subject, int parameter, const TensorType& whole) {
  if (subject.choices.empty()) return whole;
  const std::optional<Split>& split = subject.choices[parameter].split;
  return split ? split->type_of(whole, subject.graph.share) : whole;
}

TensorType held_type(const ParameterStore& store, const Subject& subject, int parameter) {
  TensorType type = part_of(subject, parameter, store.tensors()->whole_type(parameter));
  if (store.has_mixed_precision() && type.requires_grad) type.dtype = widened(type.dtype);
  return type;
}

void add_precision_costs(const ParameterStore& store, const Subject& subject, proto::Trace& trace) {
  std::vector<std::set<at::ScalarType>> dtypes(trace.parameters_size());
  for (const Value& value : subject.graph.values) {
    if (value.source == Value::Source::kParameter) dtypes[value.index].insert(value.type.dtype);
  }
  for (int i = 0; proto::Trace::Parameter& parameter : *trace.mutable_parameters()) {
    const TensorType held = held_type(store, subject, i);
    parameter.set_bytes(part_of(subject, i, store.tensors()->given_type(i)).bytes());
    parameter.set_stays_unsharded(!Parts::can_shard(held));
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

void add_update_costs(const ParameterStore& store, const Subject& subject, const Optimizers& optimizers, bool timed,
                      proto::Trace& trace) {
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
    const int64_t bytes = held_type(store, subject, static_cast<int>(i)).bytes();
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
        const auto rows = microbatch.live_rows.lists.find(value);
        const bool has_dead_rows = rows != microbatch.live_rows.lists.end();
        const TensorType& type = has_dead_rows ? as_run->type(value) : graph.type(value);
        const auto weight = static_cast<double>(graph.type(value).numel());
        live += has_dead_rows ? weight * static_cast<double>(rows->second.numel() * type.sizes.back()) /
                                    static_cast<double>(type.numel())
                              : weight;
        all += weight;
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
Graph with_room_to_cut(const ParameterStore& store, Graph fused, const Graph& recorded, PassOptions options) {
  const auto no_costs = [](std::span<const Node* const> distinct) { return std::vector<Cost>(distinct.size()); };
  if (can_cut_as_asked(make_trace(fused, *store.tensors(), no_costs), store.mesh().config())) return fused;
  std::vector<NamedRule> rules(options.rules.begin(), options.rules.end());
  std::erase_if(rules, [](const NamedRule& rule) { return rule.name == kProjections || rule.name == kRowPrograms; });
  options.rules = rules;
  return run_passes(recorded, options);
}

Subject subject_of(const ParameterStore& store, const PlanRequest& request) {
  const Microbatch& microbatch = largest_of(request);
  const Graph& recorded = request.as_recorded.at(microbatch.graph.get());
  const int ranks = store.mesh().layout().tensor_ranks();
  Subject subject{recorded};
  if (ranks > 1)
    subject.choices = choose_splits(recorded, static_cast<int>(store.tensors()->parameters().size()), ranks);
  std::vector<std::optional<Split>> splits;
  for (const SplitChoice& choice : subject.choices) splits.push_back(choice.split);
  PassOptions options = request.passes;
  options.tensor_parallel = {{0, ranks}, splits};

  // If every label of the first batch is masked, little may be live; later batches will need it all.
  if (microbatch.lacks_term || recorded.results().empty()) {
    distribute(subject.graph, options);
  } else {
    subject.graph =
        with_room_to_cut(store, ranks > 1 ? run_passes(recorded, options) : *microbatch.graph, recorded, options);
  }
  return subject;
}

void add_splits(const Subject& subject, proto::Plan& plan) {
  for (int index = 0; const auto& [split, why_whole] : subject.choices) {
    proto::Plan::Parameter& parameter = *plan.mutable_parameters(index++);
    parameter.set_why_whole(why_whole);
    parameter.clear_split();
    if (!split) continue;
    parameter.mutable_split()->set_axis(split->axis);
    parameter.mutable_split()->mutable_segments()->Assign(split->segments.begin(), split->segments.end());
  }
  const std::set<std::string> names = whole_operators(subject.graph);
  plan.mutable_whole_operators()->Assign(names.begin(), names.end());
}

proto::Trace trace_of(const ParameterStore& store, const PlanRequest& request, const Subject& subject, bool timed) {
  const Microbatch& microbatch = largest_of(request);
  const Graph& recorded = request.as_recorded.at(microbatch.graph.get());
  const Graph& graph = subject.graph;
  const TrialSubject tried{graph, microbatch.known, microbatch.random, *store.tensors(),
                           store.mesh().device().for_trials()};
  const GeneratorGuard generator;
  const bool costs_matter = store.mesh().config().plan_file().empty() || !store.mesh().config().report_dir().empty();
  proto::Trace trace = make_trace(graph, *store.tensors(), [&](std::span<const Node* const> distinct) {
    return costs_matter ? try_nodes(tried, distinct, timed) : std::vector<Cost>(distinct.size());
  });
  discount_dead_rows(graph, microbatch.graph.get(), request.microbatches, trace);
  add_precision_costs(store, subject, trace);
  add_update_costs(store, subject, request.optimizers, timed, trace);
  trace.set_known_bytes(known_bytes(request.microbatches) / std::ssize(request.microbatches));
  trace.set_record_seconds(kRecordSecondsPerNode * static_cast<double>(recorded.nodes.size()));
  if (graph.share.count > 1) trace.set_tensor_parallel_degree(graph.share.count);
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
  const int planner = store.mesh().layout().rank_of({.replica = request.largest_replica});
  const auto on_rank = [&](int rank, auto work) {
    Claim claim = store.mesh().claim(request.call);
    job.rank() == rank ? agree_after(job, claim, work) : agree(job, claim);
  };

  const bool timed = store.mesh().config().trace_execution_times();
  proto::Trace trace;
  if (timed) job.abort_on_error([&] { measure_links(job, store.mesh().device(), trace); });
  // Ranks on one machine share its caches, its memory and perhaps its cores, so they are timed while all are at work.
  const bool traces = job.rank() == planner || (timed && !request.microbatches.empty());
  Subject subject;
  on_rank(traces ? job.rank() : planner, [&] {
    subject = subject_of(store, request);
    trace.MergeFrom(trace_of(store, request, subject, timed));
  });
  if (timed)
    job.abort_on_error([&] { scale_to_slowest(job, store.mesh().replica() == request.largest_replica, trace); });

  // The trace is written before planning, which may fail, so that `pipewright plan` can then try other clusters.
  const bool reports = !store.mesh().config().report_dir().empty();
  if (reports) {
    broadcast_message(job, trace, planner);
    const auto text_of = [&](bool optimized) {
      return job.abort_on_error([&] {
        if (job.rank() != planner) return broadcast(job.world(), {}, planner);
        const Graph& graph = optimized ? subject.graph : request.as_recorded.at(largest_of(request).graph.get());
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
    plan =
        make_plan(trace, config,
                  {job.size(), job.machines(), store.mesh().device().memory_bytes(), request.call != Call::kEvalStep});
    add_splits(subject, plan);
  });
  broadcast_message(job, plan, planner);
  if (reports) on_rank(0, [&] { report_plan(store.mesh().config(), plan); });
  return plan;
}

}  // namespace pipewright
