#include "engine/execution/trial.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <map>
#include <vector>

#include "engine/execution/stopwatch.h"
#include "engine/memory/allocator.h"
#include "tracer/backward_node.h"
#include "tracer/model_tensors.h"
#include "tracer/replay.h"

namespace pipewright {
namespace {

constexpr int kTimedRuns = 5;
constexpr double kSecondsOfTiming = 0.2;

at::Tensor made_up(const TensorType& type) {
  const at::Tensor tensor = type.dense() ? at::empty_strided(type.sizes, type.strides, at::dtype(type.dtype))
                                         : at::empty(type.sizes, type.dtype);
  return tensor.fill_(at::isFloatingType(type.dtype) ? 0.5 : 0.0);
}

// Tells, without holding on to a tensor, whether something else still does.
class Watch {
 public:
  explicit Watch(const at::Tensor& tensor) {
    if (tensor.defined() && tensor.has_storage()) storage_ = tensor.storage();
  }
  bool held() const { return storage_ && storage_.use_count() > 1; }
  int64_t bytes() const { return storage_ ? static_cast<int64_t>(storage_.nbytes()) : 0; }

 private:
  c10::Storage storage_;
};

// The inputs stay in memory throughout, so the meter sees only what the node makes.
class Trial {
 public:
  Trial(const Microbatch& microbatch, const Node& node)
      : microbatch_(microbatch),
        graph_(microbatch.program->graph),
        node_(node),
        kernel_(microbatch.program->kernel_of(node)) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const Value& value = graph_.values[node.inputs[i]];
      inputs_.push_back(value.source == Value::Source::kKnown ? microbatch.known[value.index] : made_up(value.type));
      if (kernel_ == nullptr || value.source != Value::Source::kParameter || !value.type.requires_grad) continue;
      direct_[i] = true;
      sums_[i] = at::zeros_like(inputs_[i]);
    }
  }

  Cost run() {
    cost_ = {};
    const MemoryMeter whole;
    forward();
    if (roots_.empty()) return cost_;
    backward();
    if (!put_off_.empty()) backward_weight(whole);
    return cost_;
  }

 private:
  // The positions of the inputs that something besides this trial holds.
  std::vector<int> held_inputs() const {
    std::vector<int> held;
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      if (inputs_[i].has_storage() && inputs_[i].storage().use_count() > 1) held.push_back(i);
    }
    return held;
  }

  // Each input is given a history that swallows its gradient, as the node before it would.
  Tensors arguments() const {
    Tensors tensors;
    for (int i = 0; i < std::ssize(inputs_); ++i) {
      const at::Tensor& tensor = tensors.emplace_back(inputs_[i].tensor_data());
      if (!graph_.type(node_.inputs[i]).requires_grad || sums_.contains(i)) continue;
      attach_backward({&tensor, 1}, {}, [](const Gradients&) { return Gradients(); });
    }
    return tensors;
  }

  void forward() {
    const at::AutoGradMode tracked(true);
    Tensors tensors = arguments();
    const MemoryMeter meter;
    const Stopwatch watch;
    const auto hand_over = [this](int input, Gradient gradient) {
      if (std::holds_alternative<at::Tensor>(gradient)) return add_gradient_to(sums_[input], false, gradient);
      put_off_.emplace_back(input, std::move(gradient));
    };
    tensors = kernel_ != nullptr
                  ? run_kernel(*kernel_, graph_, node_, std::move(tensors), microbatch_.random, direct_, hand_over)
                  : replay(graph_, node_, std::move(tensors), microbatch_.random);
    cost_.seconds.forward = watch.seconds();

    std::vector<std::pair<int, Watch>> made;
    absl::flat_hash_set<const c10::StorageImpl*> seen;
    for (const at::Tensor& input : inputs_) seen.insert(storage_of(input));
    roots_.clear();
    root_types_.clear();
    for (int i = 0; i < std::ssize(tensors); ++i) {
      if (node_.outputs[i] == kNoValue) continue;
      if (seen.insert(storage_of(tensors[i])).second) made.emplace_back(i, tensors[i]);
      if (!tensors[i].requires_grad()) continue;
      roots_.push_back(torch::autograd::impl::gradient_edge(tensors[i]));
      root_types_.push_back(&graph_.type(node_.outputs[i]));
    }
    tensors.clear();
    cost_.kept = {.inputs = held_inputs(), .bytes = meter.bytes()};
    cost_.forward_scratch = meter.peak() - meter.bytes();
    for (const auto& [position, output] : made) {
      if (output.held()) cost_.kept.outputs.push_back(position);
      cost_.kept.bytes = std::max<int64_t>(cost_.kept.bytes - output.bytes(), 0);
    }
  }

  // The gradients of the inputs are left out of the scratch; the trace knows of those.
  void backward() {
    Gradients seeds;
    for (const TensorType* type : root_types_) seeds.push_back(made_up(*type));
    const MemoryMeter meter;
    Stopwatch watch;
    run_backward(std::exchange(roots_, {}), std::move(seeds), [&] { watch = {}; });
    cost_.seconds.backward_input = watch.seconds();
    cost_.backward_scratch = meter.peak();
    for (const ValueId input : node_.inputs) {
      const Value& value = graph_.values[input];
      if (value.type.requires_grad && value.source == Value::Source::kNode)
        cost_.backward_scratch -= value.type.bytes();
    }
    cost_.backward_scratch = std::max<int64_t>(cost_.backward_scratch, 0);
  }

  void backward_weight(const MemoryMeter& whole) {
    cost_.weight_kept = {.inputs = held_inputs(), .bytes = std::max<int64_t>(whole.bytes(), 0)};
    const MemoryMeter meter;
    const Stopwatch watch;
    for (const auto& [input, gradient] : std::exchange(put_off_, {})) add_gradient_to(sums_[input], false, gradient);
    cost_.seconds.backward_weight = watch.seconds();
    cost_.weight_scratch = meter.peak();
  }

  const Microbatch& microbatch_;
  const Graph& graph_;
  const Node& node_;
  const Kernel* kernel_;
  Tensors inputs_;
  InputSet direct_;
  std::map<int, at::Tensor> sums_;  // by direct input

  torch::autograd::edge_list roots_;
  std::vector<const TensorType*> root_types_;
  std::vector<std::pair<int, Gradient>> put_off_;
  Cost cost_;
};

Times median_times(Trial& trial) {
  std::vector<Times> samples;
  for (const Stopwatch watch; samples.size() < kTimedRuns && watch.seconds() < kSecondsOfTiming;) {
    samples.push_back(trial.run().seconds);
  }
  const auto median = [&](double Times::* part) {
    std::ranges::sort(samples, {}, part);
    return samples[(samples.size() - 1) / 2].*part;
  };
  return {median(&Times::forward), median(&Times::backward_input), median(&Times::backward_weight)};
}

}  // namespace

Cost try_node(const Microbatch& microbatch, const Node& node, bool timed) {
  const Kernel* kernel = microbatch.program->kernel_of(node);
  Cost computed =
      kernel != nullptr ? Cost{kernel->seconds, {.outputs = {0}}} : computed_cost(microbatch.program->graph, node);
  if (!timed && (node.op == nullptr || node.op->is_custom())) return computed;
  try {
    Trial trial(microbatch, node);
    Cost cost = trial.run();
    // Where the backward is not split, the weights' share of it cannot be put off.
    if (cost.seconds.backward_weight == 0) {
      computed.seconds.backward_input += std::exchange(computed.seconds.backward_weight, 0);
    }
    cost.seconds = timed ? median_times(trial) : computed.seconds;
    return cost;
  } catch (const std::exception&) {
    return computed;
  }
}

}  // namespace pipewright
