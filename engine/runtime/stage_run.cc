#include "engine/runtime/stage_run.h"

#include <ATen/ATen.h>

#include "engine/runtime/kernel_call.h"
#include "tensors/backward_node.h"
#include "tensors/modes.h"
#include "tensors/transfers.h"

namespace pipewright {
namespace {

// Returns an alias of `tensor` whose gradient goes to `take`.
at::Tensor with_sink(const at::Tensor& tensor, std::function<void(at::Tensor)> take) {
  at::Tensor alias = tensor.tensor_data();
  attach_backward({&alias, 1}, {}, [take = std::move(take)](Gradients gradients) {
    if (gradients[0].defined()) take(std::move(gradients[0]));
    return Gradients();
  });
  return alias;
}

}  // namespace

StageRun::StageRun(const Microbatch& microbatch, int stage, const PipelineRank& rank, GradientBuckets* gradients,
                   ShardExchange* shards, std::function<void()> on_bucket_complete)
    : microbatch_(microbatch),
      executable_(*microbatch.executable),
      graph_(*microbatch.graph),
      stage_(stage),
      rank_(rank),
      gradients_(gradients),
      shards_(shards),
      recompute_(rank.placement.keeps(stage) == Keeps::kInputs && gradients != nullptr),
      on_bucket_complete_(std::move(on_bucket_complete)),
      peers_(rank.mesh.tensor_ranks()),
      interpreter_(graph_, microbatch.known, microbatch.random, rank.model, rank.device, *this) {}

Messages StageRun::forward(Messages received, int microbatch_index, BatchResults& results) {
  states_ = results.states;
  if (recompute_) inputs_ = received;
  compute(std::move(received), gradients_ != nullptr && !recompute_);

  Messages sent;
  for (const auto& [link, crossing] : executable_.crossings) {
    if (link.from != stage_) continue;
    for (const ValueId value : crossing.values) sent[link].push_back(interpreter_.fetch(value).detach());
  }
  collect(microbatch_index, results);
  seal();
  return sent;
}

Messages StageRun::backward(Messages received, std::span<const at::Tensor> seeds, bool defer_weight_gradients) {
  if (recompute_) {
    compute(std::move(inputs_), true);
    seal();
  }
  if (defer_weight_gradients) deferred_.emplace();
  torch::autograd::edge_list roots;
  Gradients gradients;
  const auto start_at = [&](ValueId value, at::Tensor gradient) {
    const auto exit = exits_.find(value);
    if (exit == exits_.end()) return;
    roots.push_back(exit->second);
    gradients.push_back(std::move(gradient));
  };
  for (auto& [link, tensors] : received) {
    for (size_t i = 0; i < tensors.size(); ++i)
      start_at(executable_.crossings.at(link).gradients[i], std::move(tensors[i]));
  }
  for (size_t i = 0; i < seeds.size(); ++i) {
    const ValueId value = graph_.loss_terms[i];
    if (!seeds[i].defined() || executable_.stage_of[value] != stage_) continue;
    // Too large a seed must become infinite, for the loss scale to learn from. A cast does that, and fill_ throws.
    const TensorType& type = graph_.type(value);
    start_at(value, upload((seeds[i] / graph_.share.count).to(type.dtype), rank_.device).expand(type.sizes).clone());
  }
  exits_.clear();
  run_backward(std::move(roots), std::move(gradients));

  Messages sent;
  for (const auto& [link, crossing] : executable_.crossings) {
    if (link.to != stage_) continue;
    for (const ValueId value : crossing.gradients) {
      const at::Tensor& gradient = entry_gradients_[value];
      sent[link].push_back(gradient.defined() ? gradient.to_dense() : graph_.type(value).empty(rank_.device).zero_());
    }
  }
  entry_gradients_.clear();
  return sent;
}

void StageRun::finish() {
  for (; deferred_ && !deferred_->empty(); deferred_->pop_front()) {
    add_gradient(deferred_->front().first, deferred_->front().second);
  }
  for (const int parameter : executable_.stages[stage_].trained) {
    const auto due = due_.find(parameter);
    if (due == due_.end() || due->second > 0) complete(parameter);
  }
}

void StageRun::compute(Messages received, bool tracked) {
  tracked_ = tracked;
  const ModeGuard modes(tracked);
  const StageCode& code = executable_.stages[stage_];
  Interpreter::OnRan on_ran;
  if (Stash::is_needed(code, rank_, tracked))
    on_ran = std::bind_front(&Stash::note, &stash_.emplace(executable_, stage_, rank_, shards_, interpreter_, tracked));
  for (auto& [link, tensors] : received) accept(executable_.crossings.at(link), std::move(tensors));
  for (const Instruction& instruction : code.instructions) interpreter_.run(instruction, on_ran);
}

void StageRun::seal() {
  const auto note_exit = [&](ValueId value) {
    if (!tracked_ || executable_.owner_of(value) != stage_) return;
    if (const at::Tensor tensor = interpreter_.fetch(value); tensor.requires_grad()) {
      exits_[value] = torch::autograd::impl::gradient_edge(tensor);
    }
  };
  for (const auto& [link, crossing] : executable_.crossings) std::ranges::for_each(crossing.gradients, note_exit);
  std::ranges::for_each(graph_.loss_terms, note_exit);
  interpreter_.release_all();
  tracked_parameters_.clear();
  tracked_ = false;
  if (stash_) stash_->seal();
}

void StageRun::accept(const Crossing& crossing, Tensors tensors) {
  for (size_t i = 0; i < tensors.size(); ++i) {
    const ValueId value = crossing.values[i];
    if (stash_) stash_->receive(value, tensors[i]);
    const auto keep = [this, value](at::Tensor gradient) { entry_gradients_[value] = std::move(gradient); };
    const bool tracked = tracked_ && graph_.values[value].has_gradient;
    interpreter_.bind(value, tracked ? with_sink(tensors[i], keep) : std::move(tensors[i]));
  }
}

at::Tensor StageRun::weight(const Value& use) {
  if (rank_.parts.shard_of(use.index)) return stash_.value().weight({use.index, use.type.dtype});
  return rank_.copies.get(use.index, rank_.model.parameters()[use.index].tensor, use.type.dtype);
}

at::Tensor StageRun::load(ValueId value) {
  const Value& source = graph_.values[value];
  if (source.source == Value::Source::kState) return states_.at(source.index);
  if (!tracked_ || !source.has_gradient) return weight(source);
  at::Tensor& alias = tracked_parameters_[value];
  if (!alias.defined()) {
    ++due_[source.index];
    alias = with_sink(weight(source),
                      [this, &source](const at::Tensor& gradient) { add_gradient(source.index, gradient); });
  }
  return alias;
}

at::Tensor StageRun::load_direct(ValueId value) {
  ++due_[graph_.values[value].index];
  return weight(graph_.values[value]);
}

void StageRun::take_gradient(ValueId value, Gradient&& gradient) {
  const int parameter = graph_.values[value].index;
  if (!deferred_ || std::holds_alternative<at::Tensor>(gradient)) return add_gradient(parameter, gradient);
  deferred_->emplace_back(parameter, std::move(gradient));
}

// A replica that waits for the others' sums cannot serve their gathers, so those come first.
SumOverReplicas StageRun::sum_over_replicas() const {
  if (shards_ == nullptr || !microbatch_.sum_over_replicas) return microbatch_.sum_over_replicas;
  return [this](const at::Tensor& sums) {
    shards_->settle();
    microbatch_.sum_over_replicas(sums);
  };
}

void StageRun::collect(int microbatch_index, BatchResults& results) {
  const auto here = [&](ValueId value) { return executable_.owner_of(value) == stage_; };
  for (size_t i = 0; i < microbatch_.terms.size(); ++i) {
    if (!here(graph_.loss_terms[i])) continue;
    // A term may be a few elements of a large activation, which must not stay for their sake.
    const at::Tensor term = interpreter_.fetch(graph_.loss_terms[i]).detach();
    results.terms[microbatch_index][i] =
        term.has_storage() && term.storage().nbytes() > term.nbytes() ? term.clone() : term;
  }
  for (const auto& [name, value] : graph_.outputs) {
    if (!here(value)) continue;
    const at::Tensor& contents = results.outputs[microbatch_index][name] = interpreter_.fetch(value).detach();
    if (microbatch_.on_output) microbatch_.on_output(name, contents);
  }
  for (const auto& [buffer, value] : graph_.states) {
    if (here(value)) results.states[buffer] = interpreter_.fetch(value).detach();
  }
}

void StageRun::add_gradient(int parameter, const Gradient& gradient) {
  const auto add = [&](const at::Tensor& sum, bool empty) { add_gradient_to(sum, empty, gradient); };
  rank_.parts.shard_of(parameter) ? shards_->add(parameter, add) : gradients_->add(parameter, add);
  if (--due_[parameter] == 0) complete(parameter);
}

void StageRun::complete(int parameter) {
  if (shards_ != nullptr) shards_->reduce(parameter);
  if (gradients_->complete(parameter)) on_bucket_complete_();
}

}  // namespace pipewright
