// These rules fuse the two ends of a language model: the embedding, and the head with its cross-entropy.
#include <ATen/ATen.h>

#include <cmath>
#include <ranges>

#include "kernels/cross_entropy.h"
#include "passes/exchanges.h"
#include "passes/linear.h"
#include "passes/row_lowering.h"

namespace pipewright {
namespace {

Kernel::Result run_embedding(int64_t padding, const std::optional<Split>& split, const Kernel::Call& call) {
  const at::Tensor& table = call.inputs[0];
  at::Tensor ids = call.inputs[1];
  at::Tensor is_left_out = padding >= 0 ? ids.eq(padding) : at::Tensor();
  at::Tensor is_elsewhere;
  if (split) {
    // An id that is no row of the whole table stays as it is, for LibTorch to refuse.
    const at::Tensor own = ids - split->ranges_of(call.peers->share())[0].begin;
    is_elsewhere = (own.lt(0) & ids.ge(0)) | (own.ge(table.size(0)) & ids.lt(split->size()));
    is_left_out = is_left_out.defined() ? is_left_out | is_elsewhere : is_elsewhere;
    ids = own.masked_fill(is_elsewhere, 0);
  }
  const at::Tensor rows = at::embedding(table, ids);
  if (split) rows.masked_fill_(is_elsewhere.unsqueeze(-1), 0);

  const auto backward = [ids, is_left_out](const Tensors& given) -> Kernel::Gradients {
    return {[=, dy = given[0]](const at::Tensor& sum, bool empty) {
      if (empty) sum.zero_();
      at::Tensor added = as_rows(dy).to(sum.scalar_type());
      if (is_left_out.defined()) added = added.masked_fill(is_left_out.reshape({-1, 1}), 0);
      // On a GPU, index_add_ adds in an order that changes from run to run.
      sum.is_cpu() ? sum.index_add_(0, ids.reshape({-1}), added)
                   : sum.index_put_({ids.reshape({-1})}, added, /*accumulate=*/true);
    }};
  };
  return {{rows}, backward};
}

std::optional<kernels::LinearCrossEntropy::Classes> own_classes(const std::optional<Split>& split, TensorPeers* peers) {
  if (!split) return std::nullopt;
  const Share share = peers->share();
  return {{.first = split->ranges_of(share)[0].begin,
           .all = split->size(),
           .most = split->size_of({0, share.count}),
           .gather = [=](const at::Tensor& own) { return peers->gather(own.unsqueeze(0), {0, {share.count}}); }}};
}

// The labels are the last input. With a split, the rank has the logits of some classes only.
Kernel::Result run_cross_entropy(const Linear& linear, const std::optional<kernels::RowFunction>& adjustment,
                                 const std::optional<Split>& split, int64_t reduction, int64_t ignored_label,
                                 const Kernel::Call& call) {
  const at::Tensor& labels = call.inputs.back();
  const at::Tensor& live = call.live_rows.front();
  const auto head = std::make_shared<kernels::LinearCrossEntropy>(
      gather_rows(as_rows(call.inputs[0]), live), linear.oriented(call.inputs[1]),
      bias_for(call.inputs[0], call.inputs.size() > 3 ? call.inputs[2] : at::Tensor()), gather_rows(labels, live),
      ignored_label, adjustment ? &*adjustment : nullptr, kernels::LinearCrossEntropy::kMostBytes,
      own_classes(split, call.peers));
  const at::Tensor losses = scatter_rows(head->forward(call.wanted[0]), live, labels.size(0));
  const at::Tensor divisor = reduction == at::Reduction::Mean ? labels.ne(ignored_label).sum() : labels.new_ones({});

  const auto backward = [&linear, head, live, divisor, peers = split ? call.peers : nullptr, rows = losses.size(0),
                         x_sizes = at::DimVector(call.inputs[0].sizes()),
                         needs_x = call.wanted[0]](const Tensors& given) -> Kernel::Gradients {
    const at::Tensor gradient = peers != nullptr ? peers->all_reduce(given[0]) : given[0];
    const at::Tensor dy = gather_rows((gradient / divisor.clamp_min(1)).expand({rows}), live);
    return {needs_x ? scatter_rows(head->x_gradient(dy), live, rows).view(x_sizes) : at::Tensor(),
            [&linear, head, dy](const at::Tensor& sum, bool empty) {
              head->add_w_gradient(linear.oriented(sum), empty, dy);
            },
            [head, dy](const at::Tensor& sum, bool empty) { head->add_bias_gradient(sum, empty, dy); }};
  };
  return {{reduction == at::Reduction::None ? losses : losses.sum() / divisor}, backward};
}

bool merges_rows(const Matcher& matcher, const Node* node) {
  if (!applies(node, "view") && !applies(node, "reshape") && !applies(node, "flatten") && !applies(node, "contiguous"))
    return false;
  const TensorType& from = matcher.type(node->inputs[0]);
  const TensorType& to = matcher.type(result_of(*node));
  return from.dtype == to.dtype && !from.sizes.empty() && from.sizes.back() == to.sizes.back();
}

// Returns this rank's part of logits that are gathered by class for the loss alone, or else the logits.
ValueId before_gathering(const Matcher& matcher, ValueId logits) {
  const Node* gather = matcher.graph().producer(logits);
  if (gather == nullptr || gather->name() != kAllGather.name || !matcher.has_one_use(logits)) return logits;
  const Split& split = matcher.graph().splits.at(gather->inputs[0]);
  return split.axis == 1 && split.segments.size() == 1 ? gather->inputs[0] : logits;
}

// A scale or a soft cap is any row program of the logits alone.
bool adjusts_logits(const Matcher& matcher, const Node* node) {
  return node != nullptr && node->inputs.size() == 1 && !node->draw && !hides_write(matcher.graph(), *node) &&
         row_rewrite_of(matcher.graph(), *node) &&
         std::ranges::count(node->outputs, kNoValue) + 1 == std::ssize(node->outputs) &&
         matcher.type(node->inputs[0]).sizes == matcher.type(node->result()).sizes;
}

// The steps lead from the loss back to the head.
std::optional<kernels::RowFunction> adjustment_of(const Matcher& matcher, std::span<const Node* const> steps) {
  const auto keeps_values = [&](const Node* step) {
    return step->is_view || merges_rows(matcher, step) ||
           (is_cast(matcher.graph(), *step) && matcher.type(step->result()).dtype == at::kFloat);
  };
  while (!steps.empty() && keeps_values(steps.front())) steps = steps.subspan(1);
  if (steps.empty()) return std::nullopt;
  const ValueId logits = steps.front()->result();
  RowLowering lowering(matcher.graph(), {matcher.type(logits).sizes, matcher.type(logits).strides});
  for (const Node* step : std::views::reverse(steps))
    merges_rows(matcher, step) ? lowering.alias(step->result(), step->inputs[0]) : void(lowering.add(*step));
  const kernels::rows::Program forward = lowering.finish({&logits, 1});
  return kernels::RowFunction{forward, kernels::rows::derive(forward, {true}, {true})};
}

// The forward also computes the input's gradient. If the logits come in chunks, each of those passes over the whole
// weight, and the weight's gradient needs the logits made again.
Tasks cross_entropy_tasks(const Graph& graph, const Linear& linear) {
  const TensorType& logits = graph.type(linear.node->result());
  const double chunks = std::ceil(static_cast<double>(logits.bytes()) / kernels::LinearCrossEntropy::kMostBytes);
  const auto weight_bytes = static_cast<double>(graph.type(linear.inputs[1]).bytes());
  Tasks tasks = fused_tasks(graph, *linear.node, linear.inputs);
  for (std::vector<Task>* phase : {&tasks.forward, &tasks.backward_input, &tasks.backward_weight}) {
    for (Task& task : *phase) task.bytes += (chunks - 1) * weight_bytes;
  }
  // Each chunk reads and writes the fp32 sum.
  for (Task& task : tasks.backward_weight)
    task.bytes += 8 * chunks * static_cast<double>(graph.type(linear.inputs[1]).numel());
  tasks.forward.push_back(
      {.bytes = 2 * static_cast<double>(logits.bytes()), .elements = 8 * static_cast<double>(logits.numel())});
  if (chunks > 1 && !tasks.backward_weight.empty()) tasks += {.backward_weight = tasks.forward};
  return tasks += {.forward = std::exchange(tasks.backward_input, {})};
}

}  // namespace

// The arguments are (logits, labels, class weights, reduction, ignored label, smoothing).
std::optional<Rewrite> match_cross_entropy(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "cross_entropy_loss") || node.inputs.size() != 2 || node.arguments[5].toDouble() != 0)
    return std::nullopt;
  const ValueId logits = before_gathering(matcher, node.inputs[0]);
  const std::optional<Split> split =
      logits != node.inputs[0] ? std::optional(matcher.graph().splits.at(logits)) : std::nullopt;
  const ValueId labels = node.inputs[1];
  if (matcher.type(logits).sizes.size() != 2 || !matcher.all_are({&logits, 1}, at::kFloat) ||
      !matcher.all_are({&labels, 1}, at::kLong)) {
    return std::nullopt;
  }
  std::vector<const Node*> steps;
  const Node* head = matcher.only_for(node, logits);
  for (; merges_rows(matcher, head) || adjusts_logits(matcher, head); head = matcher.only_for(node, head->inputs[0]))
    steps.push_back(head);
  const std::optional<Linear> linear = head != nullptr ? linear_at(matcher, *head) : std::nullopt;
  if (!linear || !kernels::row_dtype(matcher.type(linear->inputs[0]).dtype)) return std::nullopt;
  const std::optional<kernels::RowFunction> adjustment = adjustment_of(matcher, steps);
  if (adjustment && (adjustment->forward.has_reduction() || adjustment->derivative.gradients.front() < 0))
    return std::nullopt;

  Rewrite rewrite{linear->inputs,
                  {std::bind_front(run_cross_entropy, *linear, adjustment, split, node.arguments[3].toInt(),
                                   node.arguments[4].toInt()),
                   cross_entropy_tasks(matcher.graph(), *linear),
                   {logits}}};
  rewrite.inputs.push_back(labels);
  return rewrite;
}

// The arguments are (weight, indices, padding index, scale by frequency, sparse).
Kernel embedding_kernel(const Graph& graph, const Node& node, const std::optional<Split>& split) {
  Tasks tasks = fused_tasks(graph, node, node.inputs);
  std::swap(tasks.backward_input, tasks.backward_weight);
  return {.run = std::bind_front(run_embedding, node.arguments[2].toInt(), split),
          .tasks = tasks,
          .name = "split::embedding",
          .replaces = node.name()};
}

std::optional<Rewrite> match_embedding(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "embedding") || node.arguments[3].toBool()) return std::nullopt;
  const at::ScalarType dtype = matcher.type(node.inputs[0]).dtype;
  if (!at::isFloatingType(dtype) || !matcher.all_are(ValueIds{node.inputs[0], result_of(node)}, dtype))
    return std::nullopt;
  return Rewrite{node.inputs, embedding_kernel(matcher.graph(), node, std::nullopt)};
}

}  // namespace pipewright
