#include "engine/planning/step_trace.h"

#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/optimizer_step.h"
#include "engine/parameters/parts.h"
#include "engine/planning/calibration.h"
#include "engine/planning/trace.h"
#include "engine/runtime/trial.h"
#include "partitioner/prices.h"
#include "proto/config.h"

namespace pipewright {
namespace {

// Returns the type of the first tensor-parallel rank's part of a parameter.
TensorType part_of(const Subject& subject, int parameter, const TensorType& whole) {
  if (subject.choices.empty()) return whole;
  const std::optional<Split>& split = subject.choices[parameter].split;
  return split ? split->type_of(whole, subject.graph.share) : whole;
}

// Returns that part as the rank will hold it to train.
TensorType held_type(const ModelTensors& model, const Subject& subject, const proto::Config& config, int parameter) {
  TensorType type = part_of(subject, parameter, model.whole_type(parameter));
  if ((config.bf16() || config.fp16()) && type.requires_grad) type.dtype = widened(type.dtype);
  return type;
}

void add_precision_costs(const ModelTensors& model, const Subject& subject, const proto::Config& config,
                         proto::Trace& trace) {
  std::vector<std::set<at::ScalarType>> dtypes(trace.parameters_size());
  for (const Value& value : subject.graph.values) {
    if (value.source == Value::Source::kParameter) dtypes[value.index].insert(value.type.dtype);
  }
  for (int i = 0; proto::Trace::Parameter& parameter : *trace.mutable_parameters()) {
    const TensorType held = held_type(model, subject, config, i);
    parameter.set_bytes(part_of(subject, i, model.given_type(i)).bytes());
    parameter.set_stays_unsharded(!Parts::can_shard(held));
    const auto bytes_in = [&](at::ScalarType dtype) {
      return held.numel() * static_cast<int64_t>(c10::elementSize(dtype));
    };
    for (const at::ScalarType dtype : dtypes[i++])
      parameter.set_cast_bytes(parameter.cast_bytes() + (dtype != held.dtype ? bytes_in(dtype) : 0));
    // A 16-bit parameter's gradient is there in its own dtype too.
    const int64_t bytes = held.bytes() * (is_16_bit(held.dtype) && parameter.trainable() ? 2 : 1);
    parameter.set_copy_bytes(bytes + parameter.cast_bytes() - parameter.bytes());
    parameter.set_wider_gradient_bytes(bytes_in(widened(held.dtype)) - parameter.bytes());
  }
}

void add_update_costs(const PlanRequest& request, const Subject& subject, const proto::Config& config,
                      proto::Trace& trace) {
  std::vector<std::optional<int>> states(trace.parameters_size(),
                                         request.optimizers.empty() ? std::optional(2) : std::nullopt);
  for (const torch::optim::Optimizer& optimizer : request.optimizers) {
    for (size_t i = 0; const auto* options : options_by_parameter(request.model, optimizer)) {
      if (options != nullptr) states[i] = states[i].value_or(0) + state_tensors(*options);
      ++i;
    }
  }
  for (int i = 0; proto::Trace::Parameter& parameter : *trace.mutable_parameters()) {
    const int64_t bytes = held_type(request.model, subject, config, i).bytes();
    if (const std::optional<int> count = states[i++]; count && parameter.trainable()) {
      parameter.set_optimizer_bytes(*count * bytes);
      parameter.set_update_bytes((2 + *count) * bytes);
    }
  }
}

void time_update(int partitions, at::Device device, proto::Trace& trace) {
  int64_t all = 0;
  for (const proto::Trace::Parameter& parameter : trace.parameters()) all += parameter.update_bytes();
  const double rate = measure_update(all / partitions, device);
  for (proto::Trace::Parameter& parameter : *trace.mutable_parameters())
    parameter.set_update_seconds(rate * static_cast<double>(parameter.update_bytes()));
}

// Returns the share of a kernel's work that is left by the dead rows and the masks of one microbatch.
double live_share(const Graph& graph, const Node& node, const Microbatch& microbatch) {
  const LiveRows& found = microbatch.live_rows;
  if (const auto form = found.mask_forms.find(node.result()); form != found.mask_forms.end())
    return form->second == MaskForm::kCausal && node.kernel->takes_mask_form ? 0.5 : 1;
  double live = 0;
  double all = 0;
  for (const ValueId value : node.kernel->live_rows_of) {
    const auto weight = static_cast<double>(graph.type(value).numel());
    all += weight;
    if (const auto rows = found.lists.find(value); rows != found.lists.end()) {
      const TensorType& whole = microbatch.graph->type(value);
      live +=
          weight * static_cast<double>(rows->second.numel() * whole.sizes.back()) / static_cast<double>(whole.numel());
    } else {
      live += weight;
    }
  }
  return all > 0 ? live / all : 1;
}

// Work follows the share of live rows, on average over the microbatches with this graph. Memory does not, since a later
// batch may have no dead rows.
void discount_dead_rows(const PlanRequest& request, const Graph& graph, proto::Trace& trace) {
  const Graph* as_run = request.largest().graph.get();
  for (int index = 0; const Node& node : graph.nodes) {
    proto::Trace::Operator& op = *trace.mutable_operators(index++);
    if (!node.kernel) continue;
    double sum = 0;
    int count = 0;
    for (const Microbatch& microbatch : request.microbatches) {
      if (microbatch.graph.get() != as_run) continue;
      sum += live_share(graph, node, microbatch);
      ++count;
    }
    scale_work(op, sum / count);
  }
}

// These figures are of the model as it was written, whatever is fused, skipped or computed again.
void add_model_work(const Graph& recorded, proto::Trace& trace) {
  std::map<at::ScalarType, double> flops{{at::kFloat, 0}};
  for (const Node& node : recorded.nodes) {
    if (node.is("embedding") && trace.tokens() == 0) trace.set_tokens(recorded.type(node.inputs[1]).numel());
    const Tasks tasks = counted_cost(recorded, node).tasks;
    for (const std::vector<Task>* phase : {&tasks.forward, &tasks.backward_input, &tasks.backward_weight}) {
      for (const Task& task : *phase) flops[task.dtype] += task.arithmetic.flops;
    }
  }
  for (const auto& [dtype, count] : flops) trace.set_flops(trace.flops() + count);
  trace.set_dtype(dtype_of(std::ranges::max_element(flops, {}, [](const auto& one) { return one.second; })->first));
  trace.set_recorded_operators(std::ssize(recorded.nodes));
}

}  // namespace

proto::Trace trace_of(const PlanRequest& request, const Subject& subject, const Measuring& measuring) {
  const Microbatch& microbatch = request.largest();
  const Graph& graph = subject.graph;
  const GeneratorGuard generator;
  proto::Trace trace = make_trace(graph, request.model, [&](std::span<const Node* const> distinct) {
    if (!measuring.device) return std::vector<Cost>(distinct.size());
    return try_nodes({graph, microbatch.known, microbatch.random, request.model, *measuring.device}, distinct,
                     measuring.is_timed);
  });
  discount_dead_rows(request, graph, trace);
  add_precision_costs(request.model, subject, measuring.resolved, trace);
  add_update_costs(request, subject, measuring.resolved, trace);
  if (measuring.is_timed && measuring.device) time_update(measuring.resolved.partitions(), *measuring.device, trace);
  add_model_work(request.largest_as_recorded(), trace);
  price_unmeasured(trace, measuring.hardware);

  *trace.mutable_hardware() = measuring.hardware;
  *trace.mutable_settings() = proto::recording_settings(measuring.resolved);
  trace.set_is_timed(measuring.is_timed);
  trace.set_rows(microbatch.rows);
  trace.set_known_bytes(known_bytes(request.microbatches) / std::ssize(request.microbatches));
  if (graph.share.count > 1) trace.set_tensor_parallel_degree(graph.share.count);
  trace.set_microbatches(request.all_microbatches);
  trace.set_forwards_first(request.forwards_first);
  trace.set_loss_bytes(request.loss_bytes);
  trace.set_depends_on_microbatches(request.depends_on_microbatches);
  return trace;
}

}  // namespace pipewright
