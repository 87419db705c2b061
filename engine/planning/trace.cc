#include "engine/planning/trace.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <utility>

#include "engine/runtime/regions.h"
#include "proto/files.h"

namespace pipewright {
namespace {

// The ledger follows the memory of activations through a forward. A view shares the memory of its base, and the first
// node to keep a memory is charged for it. Parameters and known values are counted elsewhere.
class MemoryLedger {
 public:
  MemoryLedger(const Graph& graph, Keeps keeps)
      : graph_(graph), regions_(graph, keeps), memories_(graph.values.size()) {
    for (size_t value = 0; value < memories_.size(); ++value) memories_[value].base = static_cast<ValueId>(value);
    for (const Node& node : graph.nodes) {
      for (const ValueId input : node.inputs) memory(input).last_user = &node;
      for (const ValueId output : node.outputs) {
        if (output == kNoValue) continue;
        if (node.is_view) memories_[output].base = memories_[node.inputs[0]].base;
        memories_[output].bytes = graph.type(output).bytes();
      }
      for (const Node::Write& write : node.writes) {
        memories_[node.outputs[write.output]].base = memories_[node.inputs[write.input]].base;
      }
    }
  }

  // The figures are an operator's own, or one of its Recomputed messages.
  template <class Figures>
  void charge(const Node& node, const Cost& cost, Figures& figures) {
    if (const int region = regions_.of_node[&node - graph_.nodes.data()]; std::exchange(region_, region) != region)
      restored_bytes_ = 0;
    int64_t gradients = gradient_bytes_;
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      if (memories_[output].base == output) open(memories_[output], output);
      if (graph_.type(output).requires_grad && !node.is_view) gradients += graph_.type(output).bytes();
    }
    // A node that runs again needs its inputs, unless those are made again too.
    Cost::Held held = cost.kept;
    figures.set_runs_again(regions_.runs_again(node));
    for (int i = 0; figures.runs_again() && i < std::ssize(node.inputs); ++i) {
      if (!regions_.is_dropped[memory(node.inputs[i]).base]) held.inputs.push_back(i);
    }
    figures.set_kept_bytes(hold(node, held, [&](Memory& kept) {
      if (regions_.is_dropped[kept.base]) {
        restored_bytes_ += std::exchange(kept.restored, true) ? 0 : kept.bytes;
        return false;
      }
      if (kept.open && !kept.kept) passing_bytes_ -= kept.bytes;
      return !std::exchange(kept.kept, true);
    }));
    figures.set_forward_scratch_bytes(passing_bytes_ + cost.forward_scratch);
    figures.set_backward_scratch_bytes(gradients + restored_bytes_ + cost.backward_scratch);

    for (const ValueIds* values : {&node.inputs, &node.outputs}) {
      for (const ValueId value : *values) {
        if (value != kNoValue && memory(value).last_user == &node) close(memory(value));
      }
    }
  }

  int64_t charge_deferred(const Node& node, const Cost& cost) {
    return hold(node, cost.weight_kept, [](Memory& kept) { return !std::exchange(kept.weight_kept, true); });
  }

 private:
  struct Memory {
    ValueId base;
    int64_t bytes = 0;
    const Node* last_user = nullptr;
    bool open = false;  // A memory is open from when it is made until its last use.
    bool kept = false;
    bool restored = false;
    bool weight_kept = false;
    bool has_gradient = false;
  };

  Memory& memory(ValueId value) { return memories_[memories_[value].base]; }

  void open(Memory& made, ValueId value) {
    made.open = true;
    made.has_gradient = graph_.type(value).requires_grad;
    passing_bytes_ += made.bytes;
    if (made.has_gradient) gradient_bytes_ += made.bytes;
  }
  void close(Memory& used) {
    if (!std::exchange(used.open, false)) return;
    if (!used.kept) passing_bytes_ -= used.bytes;
    if (used.has_gradient) gradient_bytes_ -= used.bytes;
  }

  template <class IsFirst>
  int64_t hold(const Node& node, const Cost::Held& held, IsFirst is_first) {
    int64_t bytes = held.bytes;
    const auto add = [&](ValueId value) {
      bytes += value != kNoValue && is_first(memory(value)) ? memory(value).bytes : 0;
    };
    for (const int input : held.inputs) add(node.inputs[input]);
    for (const int output : held.outputs) add(node.outputs[output]);
    return bytes;
  }

  const Graph& graph_;
  Regions regions_;
  int region_ = kNoRegion;
  int64_t restored_bytes_ = 0;    // The backward of the region's nodes so far needs this much made again.
  std::vector<Memory> memories_;  // The vector is indexed by value.
  int64_t passing_bytes_ = 0;     // This counts the open memories that no node has kept so far.
  int64_t gradient_bytes_ = 0;    // The gradients of the open memories take this much when the backward gets here.
};

uint64_t cost_key(const Graph& graph, const Node& node) {
  Digest key(node.signature);
  key.add(node.outputs.size());
  for (const ValueId input : node.inputs) key.add(graph.values[input].source);
  return key.value();
}

void add_tasks(std::span<const Task> tasks, google::protobuf::RepeatedPtrField<proto::Trace::Task>& messages) {
  constexpr proto::Hardware::Arithmetic kKinds[] = {proto::Hardware::MATMUL, proto::Hardware::ATTENTION,
                                                    proto::Hardware::CONVOLUTION};
  for (const Task& task : tasks) {
    proto::Trace::Task& message = *messages.Add();
    message.set_flops(task.arithmetic.flops);
    message.set_arithmetic(kKinds[static_cast<int>(task.arithmetic.kind)]);
    message.set_dtype(dtype_of(task.dtype));
    message.set_size(task.arithmetic.size);
    message.set_bytes(task.bytes);
    message.set_elements(task.elements);
  }
}

void add_work(const Cost& cost, proto::Trace::Operator& op) {
  add_tasks(cost.tasks.forward, *op.mutable_forward_tasks());
  add_tasks(cost.tasks.backward_input, *op.mutable_backward_input_tasks());
  add_tasks(cost.tasks.backward_weight, *op.mutable_backward_weight_tasks());
  op.set_forward_exchanged_bytes(cost.tasks.forward_exchanged_bytes);
  op.set_backward_exchanged_bytes(cost.tasks.backward_exchanged_bytes);
  op.set_forward_seconds(cost.seconds.forward);
  op.set_backward_input_seconds(cost.seconds.backward_input);
  op.set_backward_weight_seconds(cost.seconds.backward_weight);
}

}  // namespace

proto::Hardware::Dtype dtype_of(at::ScalarType dtype) {
  if (dtype == at::kBFloat16) return proto::Hardware::BF16;
  if (dtype == at::kHalf) return proto::Hardware::FP16;
  return dtype == at::kDouble ? proto::Hardware::FP64 : proto::Hardware::FP32;
}

void scale_work(proto::Trace::Operator& op, double factor) {
  op.set_forward_seconds(factor * op.forward_seconds());
  op.set_backward_input_seconds(factor * op.backward_input_seconds());
  op.set_backward_weight_seconds(factor * op.backward_weight_seconds());
  for (auto* tasks :
       {op.mutable_forward_tasks(), op.mutable_backward_input_tasks(), op.mutable_backward_weight_tasks()}) {
    for (proto::Trace::Task& task : *tasks) {
      task.set_flops(factor * task.flops());
      task.set_bytes(factor * task.bytes());
      task.set_elements(factor * task.elements());
    }
  }
}

proto::Trace make_trace(const Graph& graph, const ModelTensors& model, CostsOf costs_of) {
  proto::Trace trace;
  trace.set_format(proto::kTraceFormat);
  for (int index = 0; const ModelTensors::Entry& entry : model.parameters()) {
    proto::Trace::Parameter& parameter = *trace.add_parameters();
    parameter.mutable_names()->Assign(entry.names.begin(), entry.names.end());
    parameter.set_bytes(model.given_type(index++).bytes());
    parameter.set_trainable(entry.tensor.requires_grad());
  }
  for (const ModelTensors::Entry& buffer : model.buffers()) {
    trace.set_buffer_bytes(trace.buffer_bytes() + TensorType::of(buffer.tensor).bytes());
  }

  absl::flat_hash_map<uint64_t, size_t> kinds;
  std::vector<const Node*> distinct;
  for (const Node& node : graph.nodes) {
    if (kinds.try_emplace(cost_key(graph, node), distinct.size()).second) distinct.push_back(&node);
  }
  const std::vector<Cost> costs = costs_of(distinct);

  MemoryLedger ledger(graph, Keeps::kAll);
  MemoryLedger keeping_products(graph, Keeps::kProducts);
  MemoryLedger keeping_region_inputs(graph, Keeps::kRegionInputs);
  std::vector<int> traced(graph.values.size(), -1);
  std::vector<int> ordinals(model.parameters().size());
  for (const Node& node : graph.nodes) {
    proto::Trace::Operator& op = *trace.add_operators();
    op.set_name(node.recorded_name());
    op.set_module(model.module_of(graph.anchor(node)));

    for (const ValueId input : node.inputs) {
      const Value& value = graph.values[input];
      if (traced[input] >= 0) op.add_inputs(traced[input]);
      if (value.source != Value::Source::kParameter) continue;
      proto::Trace::Use& use = *op.add_uses();
      use.set_parameter(value.index);
      // A kernel may use its weight later than the operator did that it replaces.
      use.set_ordinal(ordinals[value.index] = std::max(ordinals[value.index], value.ordinal));
    }
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      traced[output] = trace.values_size();
      op.add_outputs(traced[output]);
      proto::Trace::Value& value = *trace.add_values();
      value.set_bytes(graph.type(output).bytes());
      value.set_has_gradient(graph.type(output).requires_grad);
    }

    const Cost& cost = costs[kinds.at(cost_key(graph, node))];
    add_work(cost, op);
    op.set_weight_kept_bytes(ledger.charge_deferred(node, cost));
    op.set_weight_scratch_bytes(cost.weight_scratch);
    ledger.charge(node, cost, op);
    keeping_products.charge(node, cost, *op.mutable_keeping_products());
    keeping_region_inputs.charge(node, cost, *op.mutable_keeping_region_inputs());
  }
  return trace;
}

}  // namespace pipewright
