#include "engine/execution/stage_run.h"

#include <ATen/ATen.h>

#include "engine/device/rank_device.h"
#include "tracer/backward_node.h"
#include "tracer/replay.h"

namespace pipewright {
namespace {

// An alias of `tensor` whose gradient goes to `take`.
at::Tensor with_sink(const at::Tensor& tensor, std::function<void(at::Tensor)> take) {
  at::Tensor alias = tensor.tensor_data();
  attach_backward({&alias, 1}, {}, [take = std::move(take)](Gradients gradients) {
    if (gradients[0].defined()) take(std::move(gradients[0]));
    return Gradients();
  });
  return alias;
}

}  // namespace

StageRun::StageRun(const Microbatch& microbatch, int stage, const ModelTensors& model, at::Device device,
                   GradientBuckets* gradients, bool recompute)
    : microbatch_(microbatch),
      program_(*microbatch.program),
      stage_(stage),
      model_(model),
      device_(device),
      gradients_(gradients),
      recompute_(recompute && gradients != nullptr) {}

Messages StageRun::forward(Messages received, int microbatch_index, StepProducts& products) {
  states_ = products.states;
  if (recompute_) inputs_ = received;
  compute(std::move(received), gradients_ != nullptr && !recompute_);

  Messages sent;
  for (const auto& [link, crossing] : program_.crossings) {
    if (link.from != stage_) continue;
    for (const ValueId value : crossing.values) sent[link].push_back(fetch(value).detach());
  }
  collect(microbatch_index, products);
  seal();
  return sent;
}

Messages StageRun::backward(Messages received, std::span<const double> pool_scales, bool put_off) {
  if (recompute_) {
    compute(std::move(inputs_), true);
    seal();
  }
  if (put_off) put_off_.emplace();
  const Graph& graph = program_.graph;
  torch::autograd::edge_list roots;
  Gradients seeds;
  const auto start_at = [&](ValueId value, at::Tensor gradient) {
    const auto exit = exits_.find(value);
    if (exit == exits_.end()) return;
    roots.push_back(exit->second);
    seeds.push_back(std::move(gradient));
  };
  for (auto& [link, tensors] : received) {
    for (size_t i = 0; i < tensors.size(); ++i)
      start_at(program_.crossings.at(link).gradients[i], std::move(tensors[i]));
  }
  for (size_t i = 0; i < microbatch_.terms.size(); ++i) {
    const auto [coefficient, pool, differentiable] = microbatch_.terms[i];
    const ValueId value = graph.loss_terms[i];
    if (!differentiable || program_.stage_of[value] != stage_) continue;
    const double seed = coefficient * microbatch_.pool_weights[pool] * pool_scales[pool];
    start_at(value, graph.type(value).empty(device_).fill_(seed));
  }
  exits_.clear();
  run_backward(std::move(roots), std::move(seeds));

  Messages sent;
  for (const auto& [link, crossing] : program_.crossings) {
    if (link.to != stage_) continue;
    for (const ValueId value : crossing.gradients) {
      const at::Tensor& gradient = entry_gradients_[value];
      sent[link].push_back(gradient.defined() ? gradient.to_dense() : graph.type(value).empty(device_).zero_());
    }
  }
  entry_gradients_.clear();
  return sent;
}

void StageRun::finish() {
  for (; put_off_ && !put_off_->empty(); put_off_->pop_front()) {
    add_gradient(put_off_->front().first, put_off_->front().second);
  }
  for (const int parameter : program_.stages[stage_].trained) {
    const auto due = due_.find(parameter);
    if (due == due_.end() || due->second > 0) gradients_->complete(parameter);
  }
}

void StageRun::compute(Messages received, bool tracked) {
  tracked_ = tracked;
  const ModeGuard modes(tracked, std::nullopt);
  for (auto& [link, tensors] : received) accept(program_.crossings.at(link), std::move(tensors));
  for (const Instruction& instruction : program_.stages[stage_].instructions) execute(instruction);
}

void StageRun::seal() {
  const auto note_exit = [&](ValueId value) {
    if (!tracked_ || program_.owner_of(value) != stage_) return;
    if (const at::Tensor tensor = fetch(value); tensor.requires_grad()) {
      exits_[value] = torch::autograd::impl::gradient_edge(tensor);
    }
  };
  for (const auto& [link, crossing] : program_.crossings) std::ranges::for_each(crossing.gradients, note_exit);
  std::ranges::for_each(program_.graph.loss_terms, note_exit);
  values_.clear();
  uploaded_.clear();
  tracked_parameters_.clear();
}

void StageRun::accept(const Crossing& crossing, Tensors tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const ValueId value = crossing.values[i];
    const auto keep = [this, value](at::Tensor gradient) { entry_gradients_[value] = std::move(gradient); };
    const bool tracked = tracked_ && program_.has_gradient[value];
    values_[value] = tracked ? with_sink(tensors[i], keep) : std::move(tensors[i]);
  }
}

void StageRun::execute(const Instruction& instruction) {
  const Graph& graph = program_.graph;
  const Node& node = *instruction.node;
  const InputSet direct = tracked_ ? instruction.direct : InputSet();
  const auto parameter_at = [&graph, &node](size_t input) { return graph.values[node.inputs[input]].index; };
  Tensors inputs;
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    const bool is_direct = direct.any() && direct[i];
    if (is_direct) ++due_[parameter_at(i)];
    inputs.push_back(is_direct ? parameter(parameter_at(i), false) : fetch(node.inputs[i]));
  }
  // Before the operator runs, so that one which writes in place may find itself the only owner.
  for (const ValueId value : instruction.last_uses) values_.erase(value);

  Tensors outputs;
  try {
    const auto hand_over = [this, parameter_at](int input, Gradient gradient) {
      if (!put_off_ || std::holds_alternative<at::Tensor>(gradient)) return add_gradient(parameter_at(input), gradient);
      put_off_->emplace_back(parameter_at(input), std::move(gradient));
    };
    outputs = instruction.kernel != nullptr ? run_kernel(*instruction.kernel, graph, node, std::move(inputs),
                                                         microbatch_.random, direct, hand_over)
                                            : replay(graph, node, std::move(inputs), microbatch_.random);
  } catch (const std::exception&) {
    rethrow_with_place(graph, node, model_);
  }
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const ValueId output = node.outputs[i];
    const bool needed =
        output != kNoValue && std::ranges::find(instruction.last_uses, output) == instruction.last_uses.end();
    if (needed) values_[output] = std::move(outputs[i]);
  }
}

at::Tensor StageRun::fetch(ValueId value) {
  if (const auto found = values_.find(value); found != values_.end()) return found->second;
  const Value& source = program_.graph.values[value];
  switch (source.source) {
    case Value::Source::kKnown:
      if (device_.is_cpu()) return microbatch_.known[source.index];
      if (!uploaded_.contains(source.index)) uploaded_[source.index] = upload(microbatch_.known[source.index], device_);
      return uploaded_[source.index];
    case Value::Source::kState:
      return states_.at(source.index);
    default:
      ABSL_CHECK(source.source == Value::Source::kParameter);
      return parameter(source.index, tracked_ && program_.has_gradient[value]);
  }
}

at::Tensor StageRun::parameter(int index, bool tracked) {
  const at::Tensor& tensor = model_.parameters()[index].tensor;
  if (!tracked) return tensor.tensor_data();
  at::Tensor& alias = tracked_parameters_[index];
  if (!alias.defined()) {
    ++due_[index];
    alias = with_sink(tensor, [this, index](const at::Tensor& gradient) { add_gradient(index, gradient); });
  }
  return alias;
}

void StageRun::collect(int microbatch_index, StepProducts& products) {
  const Graph& graph = program_.graph;
  const auto here = [&](ValueId value) { return program_.owner_of(value) == stage_; };
  for (size_t i = 0; i < microbatch_.terms.size(); ++i) {
    if (!here(graph.loss_terms[i])) continue;
    const LossTerm& term = microbatch_.terms[i];
    products.losses.push_back(
        {term.pool, term.coefficient * microbatch_.pool_weights[term.pool], fetch(graph.loss_terms[i]).detach()});
  }
  for (const auto& [name, value] : graph.outputs) {
    if (here(value)) products.outputs[microbatch_index][name] = fetch(value).detach();
  }
  for (const auto& [buffer, value] : graph.states) {
    if (here(value)) products.states[buffer] = fetch(value).detach();
  }
}

void StageRun::add_gradient(int parameter, const Gradient& gradient) {
  gradients_->add(parameter, [&](const at::Tensor& sum, bool empty) { add_gradient_to(sum, empty, gradient); });
  if (--due_[parameter] == 0) gradients_->complete(parameter);
}

}  // namespace pipewright
