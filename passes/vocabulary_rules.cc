// These rules fuse the two ends of a language model: the embedding, and the head with its cross-entropy.
#include <ATen/ATen.h>

#include <ranges>

#include "kernels/cross_entropy.h"
#include "passes/linear.h"
#include "passes/row_lowering.h"

namespace pipewright {
namespace {

// The labels are the last input.
Kernel::Result run_cross_entropy(const Linear& linear, const std::optional<kernels::RowFunction>& adjustment,
                                 int64_t reduction, int64_t ignored_label, const Kernel::Call& call) {
  const at::Tensor& labels = call.inputs.back();
  const at::Tensor& live = call.live_rows.front();
  const auto head = std::make_shared<kernels::LinearCrossEntropy>(
      gather_rows(as_rows(call.inputs[0]), live), linear.oriented(call.inputs[1]),
      bias_for(call.inputs[0], call.inputs.size() > 3 ? call.inputs[2] : at::Tensor()), gather_rows(labels, live),
      ignored_label, adjustment ? &*adjustment : nullptr);
  const at::Tensor losses = scatter_rows(head->forward(call.wanted[0]), live, labels.size(0));
  const at::Tensor divisor = reduction == at::Reduction::Mean ? labels.ne(ignored_label).sum() : labels.new_ones({});

  const auto backward = [&linear, head, live, divisor, rows = losses.size(0),
                         x_sizes = at::DimVector(call.inputs[0].sizes()),
                         needs_x = call.wanted[0]](const Tensors& given) -> Kernel::Gradients {
    const at::Tensor& gradient = given[0];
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

}  // namespace

// The arguments are (logits, labels, class weights, reduction, ignored label, smoothing).
std::optional<Rewrite> match_cross_entropy(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "cross_entropy_loss") || node.inputs.size() != 2 || node.arguments[5].toDouble() != 0)
    return std::nullopt;
  const ValueId logits = node.inputs[0];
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

  Rewrite rewrite{
      linear->inputs,
      {std::bind_front(run_cross_entropy, *linear, adjustment, node.arguments[3].toInt(), node.arguments[4].toInt()),
       computed_times(matcher.graph(), *linear->node, linear->inputs),
       {logits}}};
  rewrite.inputs.push_back(labels);
  Times& seconds = rewrite.kernel.seconds;
  seconds.forward +=
      std::exchange(seconds.backward_input, 0) + computed_times(matcher.graph(), node, node.inputs).forward;
  return rewrite;
}

// The arguments are (weight, indices, padding index, scale by frequency, sparse).
std::optional<Rewrite> match_embedding(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "embedding") || node.arguments[3].toBool()) return std::nullopt;
  const at::ScalarType dtype = matcher.type(node.inputs[0]).dtype;
  if (!at::isFloatingType(dtype) || !matcher.all_are(ValueIds{node.inputs[0], result_of(node)}, dtype))
    return std::nullopt;

  const auto run = [padding = node.arguments[2].toInt()](const Kernel::Call& call) -> Kernel::Result {
    const auto backward = [padding, indices = call.inputs[1]](const Tensors& given) -> Kernel::Gradients {
      const at::Tensor& dy = given[0];
      return {[=](const at::Tensor& sum, bool empty) {
        if (empty) sum.zero_();
        const at::Tensor ids = indices.reshape({-1});
        at::Tensor rows = as_rows(dy).to(sum.scalar_type());
        if (padding >= 0) rows = rows.masked_fill(ids.eq(padding).unsqueeze(1), 0);
        // On a GPU, index_add_ adds in an order that changes from run to run.
        sum.is_cpu() ? sum.index_add_(0, ids, rows) : sum.index_put_({ids}, rows, /*accumulate=*/true);
      }};
    };
    return {{at::embedding(call.inputs[0], call.inputs[1])}, backward};
  };
  Rewrite rewrite{node.inputs, {run, computed_times(matcher.graph(), node, node.inputs)}};
  std::swap(rewrite.kernel.seconds.backward_input, rewrite.kernel.seconds.backward_weight);
  return rewrite;
}

}  // namespace pipewright
