#include "engine/loss/tail_run.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include "engine/device/rank_device.h"
#include "ir/operators.h"
#include "pipewright/error.h"

namespace pipewright {

namespace {

// Only one rank holds each parameter, so a function of the outputs cannot use one.
void refuse_parameters_in(const at::Tensor& loss, const ModelTensors& model) {
  absl::flat_hash_set<const torch::autograd::Node*> seen{nullptr};
  for (std::vector<const torch::autograd::Node*> pending{loss.grad_fn().get()}; !pending.empty();) {
    const torch::autograd::Node* node = pending.back();
    pending.pop_back();
    if (!seen.insert(node).second) continue;
    for (const torch::autograd::Edge& edge : node->next_edges()) pending.push_back(edge.function.get());
    const auto* leaf = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
    for (size_t i = 0; leaf != nullptr && i < model.parameters().size(); ++i) {
      if (!model.parameters()[i].tensor.is_same(leaf->variable)) continue;
      throw Error(absl::StrCat("the loss that train_step was given uses parameter '", model.parameters()[i].name(),
                               "'. Return what it needs from the step function, as an output."));
    }
  }
}

// The node is var or std. Its share is the means of its input and of their squares.
Portion moments_of(const Graph& graph, const Node& node, const at::Tensor& input) {
  const c10::IValue* named = OperatorView{graph, node}.argument_named("dim");
  const at::DimVector axes = named != nullptr && named->isIntList() ? named->toDimVector() : at::DimVector();
  const at::Tensor x = input.to(at::promote_types(input.scalar_type(), at::kDouble));
  const at::Tensor moments = at::stack({x.mean(axes), (x * x.conj()).mean(axes)});
  return {moments, static_cast<double>(x.numel()) / static_cast<double>(moments[0].numel())};
}

at::Tensor from_moments(const Graph& graph, const Node& node, std::span<const Portion> shares) {
  const OperatorView op{graph, node};
  const c10::IValue* given = op.argument_named(op.argument_named("unbiased") != nullptr ? "unbiased" : "correction");
  const double correction = given->isNone() ? 1 : given->toScalar().toDouble();
  double terms = 0;
  for (const Portion& share : shares) terms += share.weight;
  const at::Tensor moments = combine({}, shares, shares.front().value.options().device(at::kCPU));
  const at::Tensor variance =
      at::real(moments[1] - moments[0] * moments[0].conj()).clamp_min(0) * (terms / (terms - correction));
  return (node.is("std") ? variance.sqrt() : variance).reshape(op.result().sizes);
}

}  // namespace

TailRun::TailRun(const Tail& tail, std::span<const Term> terms, const Part& own, const Ledger& ledger,
                 const ModelTensors& model, at::Device device)
    : tail_(tail),
      graph_(tail.recording.graph),
      own_(own),
      model_(model),
      device_(tail.inner_nodes > 0 ? device : at::kCPU),
      interpreter_(graph_, tail.recording.known, tail.recording.random, model, device_, *this) {
  std::ranges::copy_if(ledger, std::back_inserter(parts_), [&](const Part* part) { return own.joins(*part); });
  for (size_t i = 0; i < tail.known_totals.size(); ++i) {
    const auto& [value, spread] = tail.known_totals[i];
    std::vector<Portion> shares;
    for (const Part* part : parts_) shares.push_back(part->known_totals[i]);
    interpreter_.bind(value, combine(spread, shares, options_of(value)));
  }
  for (const Node& node : tail.recording.derivations) run(node);

  std::vector<std::vector<Portion>> pools(tail.pools.size());
  for (const auto& [pool, weight, value] : terms) pools[pool].push_back({value, weight});
  for (size_t i = 0; i < pools.size(); ++i) {
    const auto& [value, spread] = tail.pools[i];
    interpreter_.bind(value, pools[i].empty() ? at::zeros(graph_.type(value).sizes, options_of(value))
                                              : combine(spread, pools[i], options_of(value)));
  }
  for (const Node& node : std::span(graph_.nodes).first(tail.inner_nodes)) run(node);
  for (size_t i = 0; i < tail.totals.size(); ++i) {
    const auto& [value, spread] = tail.totals[i];
    if (spread.combiner.needs_inputs()) {
      shares_.push_back(
          moments_of(graph_, *graph_.producer(value), interpreter_.fetch(graph_.producer(value)->inputs[0])));
      continue;
    }
    const at::Tensor share = interpreter_.fetch(value);
    shares_.push_back({tail.mixing ? with_injections(share) : share, own.totals[i].weight});
  }
}

at::Tensor TailRun::finish() {
  for (size_t i = 0; i < tail_.totals.size(); ++i) {
    const auto& [value, spread] = tail_.totals[i];
    std::vector<Portion> shares;
    for (const Part* part : parts_) shares.push_back(part == &own_ ? shares_[i] : part->totals[i]);
    // A mean over no terms takes its shape from the first share.
    if (!shares.front().value.defined()) shares.front().value = at::zeros_like(shares_[i].value);
    interpreter_.bind(value, spread.combiner.needs_inputs()
                                 ? from_moments(graph_, *graph_.producer(value), shares).to(options_of(value))
                                 : combine(spread, shares, options_of(value)));
  }
  if (tail_.function) return call_function();
  for (const Node& node : std::span(graph_.nodes).subspan(tail_.inner_nodes)) run(node);
  const at::Tensor loss = interpreter_.fetch(tail_.recording.loss);
  return tail_.mixing ? loss : with_injections(loss);
}

std::vector<at::Tensor> term_gradients(const at::Tensor& loss, std::span<const Term> terms) {
  std::vector<at::Tensor> leaves;
  for (const Term& term : terms) {
    if (term.value.requires_grad()) leaves.push_back(term.value);
  }
  std::vector<at::Tensor> gradients(terms.size());
  if (!loss.requires_grad() || leaves.empty()) return gradients;
  const std::vector<at::Tensor> found =
      torch::autograd::grad({loss}, leaves, {}, /*retain_graph=*/false, /*create_graph=*/false, /*allow_unused=*/true);
  for (size_t i = 0, next = 0; i < terms.size(); ++i) {
    if (terms[i].value.requires_grad()) gradients[i] = found[next++];
  }
  return gradients;
}

at::Tensor TailRun::load(ValueId value) { ABSL_LOG(FATAL) << "%" << value << " is no pool of the tail"; }

void TailRun::run(const Node& recorded) {
  Node node = recorded;
  ValueIds replaced;
  for (size_t i = 0; i < tail_.numbers.size(); ++i) {
    const auto [result, argument] = tail_.numbers[i];
    if (result != node.outputs.back()) continue;
    std::vector<NumberShare> shares;
    for (const Part* part : parts_) shares.push_back(part->numbers[i]);
    const double number = combine(own_.numbers[i], shares);
    if (number == own_.numbers[i].value) continue;
    if (const std::optional<int> input = node.input_for(argument)) {
      const ValueId value = replaced.emplace_back(node.inputs[*input]);
      interpreter_.bind(value, at::full(graph_.type(value).sizes, number, options_of(value)));
    } else {
      node.arguments[argument] = node.arguments[argument].isInt() ? c10::IValue(int64_t{std::llround(number)}) : number;
    }
  }
  const std::string_view name = node.op != nullptr ? absl::StripSuffix(node.op->builtin, "_") : "";
  name == "div" || name == "reciprocal" ? divide(node) : interpreter_.run({&node});
  for (const ValueId value : replaced) interpreter_.release(value);
}

// A sum over no terms that is divided by their count gives zero, as a mean over no terms does.
void TailRun::divide(Node& node) {
  const int argument = node.op->builtin.starts_with("div") ? 1 : 0;
  const std::optional<int> input = node.input_for(argument);
  at::Tensor is_zero;
  if (!input) {
    if (node.arguments[argument].toScalar().equal(0)) is_zero = at::ones({}, at::dtype(at::kBool).device(device_));
    if (is_zero.defined()) node.arguments[argument] = 1;
    interpreter_.run({&node});
  } else if (const ValueId value = node.inputs[*input]; tail_.recording.provenance_of(value) != nullptr) {
    const at::Tensor divisor = interpreter_.fetch(value);
    is_zero = divisor.eq(0);
    interpreter_.bind(value, divisor.masked_fill(is_zero, 1));
    interpreter_.run({&node});
    interpreter_.bind(value, divisor);
  } else {
    interpreter_.run({&node});
  }
  const ValueId result = node.outputs.back();
  if (is_zero.defined()) interpreter_.bind(result, interpreter_.fetch(result).masked_fill(is_zero.to(device_), 0));
}

at::Tensor TailRun::with_injections(at::Tensor loss) {
  for (const auto& [value, gradient] : tail_.injections) {
    const at::Tensor injected = (interpreter_.fetch(value) * interpreter_.fetch(gradient)).sum();
    loss = loss + (injected - injected.detach()).to(loss.dtype());
  }
  return loss;
}

at::Tensor TailRun::call_function() {
  NamedTensors outputs;
  for (size_t i = 0; i < tail_.names.size(); ++i) outputs[tail_.names[i]] = interpreter_.fetch(tail_.totals[i].value);
  const GeneratorGuard generator;
  tail_.recording.random.seed_draw(0);
  at::Tensor loss = tail_.function(outputs);
  if (loss.defined()) refuse_parameters_in(loss, model_);
  if (loss.defined() && loss.numel() == 1 && loss.is_floating_point()) return loss;
  throw Error(absl::StrCat("the loss that train_step was given returned ",
                           loss.defined() ? TensorType::of(loss).to_string() : "nothing",
                           ". Return one floating-point number."));
}

}  // namespace pipewright
