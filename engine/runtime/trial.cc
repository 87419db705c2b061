#include "engine/runtime/trial.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <deque>
#include <map>
#include <ranges>
#include <vector>

#include "engine/device/meters.h"
#include "engine/device/rank_device.h"
#include "engine/runtime/interpreter.h"
#include "engine/runtime/kernel_call.h"
#include "ir/operators.h"
#include "tensors/backward_node.h"
#include "tensors/model_tensors.h"
#include "tensors/transfers.h"

namespace pipewright {
namespace {

constexpr int64_t kBytesAtOnce = 64 << 20;
constexpr size_t kFewestRounds = 3;
constexpr size_t kMostRounds = 100;
constexpr double kSecondsOfTiming = 1;

at::Tensor made_up(const TensorType& type, at::Device device) {
  const at::Tensor tensor = type.dense()
                                ? at::empty_strided(type.sizes, type.strides, at::dtype(type.dtype).device(device))
                                : type.empty(device);
  return device.is_meta() ? tensor : tensor.fill_(at::isFloatingType(type.dtype) ? 0.5 : 0.0);
}

// A watch tells whether something else still holds a tensor's storage, without holding the tensor itself.
class StorageWatch {
 public:
  explicit StorageWatch(const at::Tensor& tensor) {
    if (tensor.defined() && tensor.has_storage()) storage_ = tensor.storage();
  }
  bool held() const { return storage_ && storage_.use_count() > 1; }
  int64_t bytes() const { return storage_ ? static_cast<int64_t>(storage_.nbytes()) : 0; }

 private:
  c10::Storage storage_;
};

// A trial runs on one rank, so its collectives give made-up results of the right sizes.
class AbsentPeers final : public TensorPeers {
 public:
  explicit AbsentPeers(Share share) : share_(share) {}

  Share share() const override { return share_; }
  at::Tensor gather(const at::Tensor& part, const Split& split) override {
    return at::ones(split.with_length(part.sizes(), split.size()), part.options());
  }
  at::Tensor reduce_scatter(const at::Tensor& term, const Split& split) override { return split.cut(term, share_); }
  at::Tensor all_reduce(const at::Tensor& term) override { return term.clone(); }

 private:
  Share share_;
};

// The inputs stay in memory throughout, so the meter sees only what the node makes.
class Trial final : Interpreter::Environment {
 public:
  Trial(const TrialSubject& subject, const Node& node)
      : graph_(subject.graph),
        node_(node),
        device_(subject.device),
        peers_(graph_.share),
        instruction_{&node, {}, node.inputs},
        interpreter_(graph_, subject.known, subject.random, subject.model, device_, *this) {
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      const ValueId input = node.inputs[i];
      const Value& value = graph_.values[input];
      inputs_[input] = value.source == Value::Source::kKnown ? upload(subject.known[value.index], device_)
                                                             : made_up(value.type, device_);
      if (!node.kernel || value.source != Value::Source::kParameter || !value.type.requires_grad) continue;
      instruction_.direct[i] = true;
      sums_[input] = at::zeros_like(inputs_[input], widened(value.type.dtype));
    }
  }

  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;

  // Call each once, in this order. The memory figures are right only if nothing else is made or freed in between.
  void forward();
  void backward();
  void backward_weight();
  const Cost& cost() const { return cost_; }

 private:
  at::Tensor load(ValueId value) override { return inputs_.at(value).tensor_data(); }
  TensorPeers* peers() override { return &peers_; }

  void take_gradient(ValueId value, Gradient&& gradient) override {
    if (std::holds_alternative<at::Tensor>(gradient)) return add_gradient_to(sums_[value], false, gradient);
    deferred_.emplace_back(value, std::move(gradient));
  }

  // Returns the positions of the inputs that something besides this trial holds.
  std::vector<int> held_inputs() const {
    std::vector<int> held;
    for (int i = 0; i < std::ssize(node_.inputs); ++i) {
      const at::Tensor& input = inputs_.at(node_.inputs[i]);
      if (input.has_storage() && input.storage().use_count() > 1) held.push_back(i);
    }
    return held;
  }

  // Each input is given a history that swallows its gradient, as the node before it would.
  void bind_inputs() {
    for (const auto& [value, input] : inputs_) {
      if (sums_.contains(value)) continue;
      const at::Tensor alias = input.tensor_data();
      if (graph_.type(value).requires_grad)
        attach_backward({&alias, 1}, {}, [](const Gradients&) { return Gradients(); });
      interpreter_.bind(value, alias);
    }
  }

  const Graph& graph_;
  const Node& node_;
  at::Device device_;
  AbsentPeers peers_;
  Instruction instruction_;
  Interpreter interpreter_;
  std::map<ValueId, at::Tensor> inputs_;
  std::map<ValueId, at::Tensor> sums_;  // These stand in for the buckets of the direct inputs.

  torch::autograd::edge_list roots_;
  std::vector<const TensorType*> root_types_;
  std::vector<std::pair<ValueId, Gradient>> deferred_;
  MemoryMeter start_{device_};
  Cost cost_;
};

void Trial::forward() {
  start_ = MemoryMeter(device_);
  const at::AutoGradMode tracked(true);
  bind_inputs();
  const MemoryMeter meter(device_);
  const Stopwatch watch(device_);
  interpreter_.run(instruction_);
  cost_.seconds.forward = watch.seconds();

  std::vector<std::pair<int, StorageWatch>> made;
  absl::flat_hash_set<const c10::StorageImpl*> seen;
  for (const auto& [value, input] : inputs_) seen.insert(storage_of(input));
  for (int i = 0; i < std::ssize(node_.outputs); ++i) {
    if (node_.outputs[i] == kNoValue) continue;
    const at::Tensor output = interpreter_.fetch(node_.outputs[i]);
    if (seen.insert(storage_of(output)).second) made.emplace_back(i, output);
    if (!output.requires_grad()) continue;
    roots_.push_back(torch::autograd::impl::gradient_edge(output));
    root_types_.push_back(&graph_.type(node_.outputs[i]));
  }
  interpreter_.release_all();
  // The meter falls below zero if autograd's thread frees what an earlier trial left only now.
  cost_.kept = {.inputs = held_inputs(), .bytes = std::max<int64_t>(meter.bytes(), 0)};
  cost_.forward_scratch = meter.peak() - meter.bytes();
  for (const auto& [position, output] : made) {
    if (output.held()) cost_.kept.outputs.push_back(position);
    cost_.kept.bytes = std::max<int64_t>(cost_.kept.bytes - output.bytes(), 0);
  }
}

// The gradients of the inputs are left out of the scratch; the trace knows of those.
void Trial::backward() {
  if (roots_.empty()) return;
  Gradients seeds;
  for (const TensorType* type : root_types_) seeds.push_back(made_up(*type, device_));
  const MemoryMeter meter(device_);
  Stopwatch watch(device_);
  run_backward(std::exchange(roots_, {}), std::move(seeds), [&] { watch = Stopwatch(device_); });
  cost_.seconds.backward_input = watch.seconds();
  cost_.backward_scratch = meter.peak();
  for (const ValueId input : node_.inputs) {
    const Value& value = graph_.values[input];
    if (value.type.requires_grad && value.source == Value::Source::kNode) cost_.backward_scratch -= value.type.bytes();
  }
  cost_.backward_scratch = std::max<int64_t>(cost_.backward_scratch, 0);
}

void Trial::backward_weight() {
  if (deferred_.empty()) return;
  cost_.weight_kept = {.inputs = held_inputs(), .bytes = std::max<int64_t>(start_.bytes(), 0)};
  const MemoryMeter meter(device_);
  const Stopwatch watch(device_);
  for (const auto& [input, gradient] : std::exchange(deferred_, {})) add_gradient_to(sums_[input], false, gradient);
  cost_.seconds.backward_weight = watch.seconds();
  cost_.weight_scratch = meter.peak();
}

// Without contents, LibTorch takes attention, convolutions and recurrent layers apart, and so keeps other memory.
bool can_try(const Node& node, at::Device device, bool timed) {
  if (node.kernel) return !device.is_meta() || !node.kernel->needs_contents;
  if (node.op == nullptr || node.op->is_custom()) return timed;
  const OperatorDefinition& definition = *node.op->definition;
  return !device.is_meta() || definition.arithmetic == nullptr || definition.linearity == Linearity::kInEach;
}

std::optional<Cost> try_node(const TrialSubject& subject, const Node& node) {
  try {
    Trial trial(subject, node);
    trial.forward();
    trial.backward();
    trial.backward_weight();
    return trial.cost();
  } catch (const std::exception&) {
    return std::nullopt;
  }
}

// Runs all forwards and then all backwards, so that each finds about the same in the caches as it will in a step. It
// takes a few nodes at a time to bound the memory.
std::vector<Times> time_round(const TrialSubject& subject, std::span<const Node* const> nodes) {
  std::vector<Times> times;
  while (times.size() < nodes.size()) {
    const MemoryMeter meter(subject.device);
    std::deque<Trial> trials;
    while (times.size() + trials.size() < nodes.size() && meter.bytes() < kBytesAtOnce) {
      trials.emplace_back(subject, *nodes[times.size() + trials.size()]);
    }
    std::ranges::for_each(trials, &Trial::forward);
    std::ranges::for_each(std::views::reverse(trials), &Trial::backward);
    std::ranges::for_each(std::views::reverse(trials), &Trial::backward_weight);
    for (const Trial& trial : trials) times.push_back(trial.cost().seconds);
  }
  return times;
}

// A step's time is a sum, so this takes means. Each node's slowest round is left out, since it paid for fresh memory.
void time_nodes(const TrialSubject& subject, std::span<const Node* const> nodes, std::span<Cost* const> costs) {
  std::vector<std::vector<Times>> rounds;
  for (const Stopwatch watch;
       rounds.size() < kFewestRounds || (rounds.size() < kMostRounds && watch.seconds() < kSecondsOfTiming);) {
    rounds.push_back(time_round(subject, nodes));
  }
  for (size_t i = 0; i < nodes.size(); ++i) {
    for (double Times::* part : {&Times::forward, &Times::backward_input, &Times::backward_weight}) {
      double sum = 0;
      double slowest = 0;
      for (const std::vector<Times>& round : rounds) {
        sum += round[i].*part;
        slowest = std::max(slowest, round[i].*part);
      }
      costs[i]->seconds.*part = (sum - slowest) / static_cast<double>(rounds.size() - 1);
    }
  }
}

}  // namespace

std::vector<Cost> try_nodes(const TrialSubject& subject, std::span<const Node* const> nodes, bool timed) {
  std::vector<Cost> costs(nodes.size());
  std::vector<const Node*> runnable;
  std::vector<Cost*> runnable_costs;
  for (size_t i = 0; i < nodes.size(); ++i) {
    const Node& node = *nodes[i];
    costs[i] = counted_cost(subject.graph, node);
    std::optional<Cost> tried = can_try(node, subject.device, timed) ? try_node(subject, node) : std::nullopt;
    if (!node.kernel || (tried && tried->seconds.backward_weight == 0)) costs[i].tasks.join_backwards();
    if (!tried) continue;
    tried->tasks = std::move(costs[i].tasks);
    tried->seconds = {};
    costs[i] = *std::move(tried);
    runnable.push_back(&node);
    runnable_costs.push_back(&costs[i]);
  }
  if (timed) time_nodes(subject, runnable, runnable_costs);
  return costs;
}

}  // namespace pipewright
