// These rules fuse attention, layer and RMS norm, and dropout, all in fp32.
//
// A norm is not fused with the residual sum before it. That would save one pass over memory that is still in the cache,
// but a cut before the norm, which is where most fall, would have to send both terms.
#include <ATen/ATen.h>

#include <cmath>
#include <limits>

#include "kernels/attention.h"
#include "kernels/elementwise.h"
#include "kernels/norm.h"
#include "passes/matcher.h"

namespace pipewright {
namespace {

bool can_drop(const Matcher& matcher, double probability) {
  return probability == 0 || (matcher.may_draw() && probability > 0 && probability < 1);
}

// The arguments are (input, probability, training).
bool is_dropout(const Matcher& matcher, const Node* node) {
  return applies(node, "dropout") && node->arguments[2].toBool() && can_drop(matcher, node->arguments[1].toDouble());
}

}  // namespace

// The arguments are (query, key, value, mask, dropout, causal, scale, grouped).
std::optional<Rewrite> match_attention(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "scaled_dot_product_attention") || !matcher.all_are(std::span(node.inputs).first(3), at::kFloat))
    return std::nullopt;
  const at::IntArrayRef query = matcher.type(node.inputs[0]).sizes;
  const at::IntArrayRef key = matcher.type(node.inputs[1]).sizes;
  const at::IntArrayRef value = matcher.type(node.inputs[2]).sizes;
  const double probability = node.arguments[4].toDouble();
  const bool causal = node.arguments[5].toBool();
  const std::span<const ValueId> mask = std::span(node.inputs).subspan(3);
  const bool covered = query.size() == 4 && key.size() == 4 && value.size() == 4 &&
                       key.slice(0, 3) == value.slice(0, 3) && query[0] == key[0] && query[1] % key[1] == 0 &&
                       can_drop(matcher, probability) &&
                       (matcher.all_are(mask, at::kBool) || matcher.all_are(mask, at::kFloat)) &&
                       (mask.empty() || (!causal && !matcher.type(mask[0]).requires_grad));
  if (!covered) return std::nullopt;

  const double scale = node.arguments[6].toOptional<double>().value_or(1 / std::sqrt(query[3]));
  const auto run = [=, draw = node.draw.value()](const Kernel::Call& call) -> Kernel::Result {
    const kernels::Attention attention{call.inputs[0],
                                       call.inputs[1],
                                       call.inputs[2],
                                       call.optional_input(3),
                                       causal,
                                       scale,
                                       {probability, call.random.child(draw).value},
                                       call.live_rows};
    return {{attention.forward()}, [attention](const Tensors& given) -> Kernel::Gradients {
              const at::Tensor& dy = given[0];
              const auto [dquery, dkey, dvalue] = attention.backward(dy);
              return {dquery, dkey, dvalue};
            }};
  };
  return Rewrite{node.inputs, {run, computed_times(matcher.graph(), node, node.inputs), result_of(node)}};
}

// The calls are layer_norm(input, shape, weight, bias, epsilon, cuDNN) and rms_norm(input, shape, weight, epsilon).
std::optional<kernels::Norm> norm_at(const Node& node) {
  const bool centered = applies(&node, "layer_norm");
  if ((!centered && !applies(&node, "rms_norm")) || !node.input_for(2)) return std::nullopt;
  const double epsilon =
      node.arguments[centered ? 4 : 3].toOptional<double>().value_or(std::numeric_limits<float>::epsilon());
  return kernels::Norm{static_cast<float>(epsilon), centered};
}

std::optional<Rewrite> match_norm(const Matcher& matcher, const Node& node) {
  const std::optional<kernels::Norm> found = norm_at(node);
  if (!found || !matcher.all_are(node.inputs, at::kFloat)) return std::nullopt;
  const auto run = [settings = *found](const Kernel::Call& call) -> Kernel::Result {
    kernels::RowNorm norm(settings, call.inputs[0], call.inputs[1]);
    return {{norm.forward(call.optional_input(2))}, [norm](const Tensors& given) -> Kernel::Gradients {
              const at::Tensor& dy = given[0];
              const auto [x, weight, bias] = norm.backward(dy);
              return {x, weight, bias};
            }};
  };
  return Rewrite{node.inputs, {run, computed_times(matcher.graph(), node, node.inputs)}};
}

std::optional<DroppedSum> dropped_sum_at(const Matcher& matcher, const Node& node) {
  const Node* dropout = &node;
  ValueIds inputs = node.inputs;
  if (matcher.is_sum(node) && matcher.type(inputs[0]).sizes == matcher.type(inputs[1]).sizes) {
    if (!is_dropout(matcher, matcher.only_for(node, inputs[0]))) std::swap(inputs[0], inputs[1]);
    dropout = matcher.only_for(node, inputs[0]);
    if (!is_dropout(matcher, dropout)) return DroppedSum{inputs};
  }
  if (!is_dropout(matcher, dropout)) return std::nullopt;
  inputs[0] = dropout->inputs[0];
  return DroppedSum{inputs, dropout->arguments[1].toDouble(), dropout->draw.value()};
}

std::optional<Rewrite> match_dropout(const Matcher& matcher, const Node& node) {
  const std::optional<DroppedSum> found = dropped_sum_at(matcher, node);
  if (!found || found->probability == 0 || !matcher.all_are(found->inputs, at::kFloat)) return std::nullopt;
  const auto run = [sum = *found](const Kernel::Call& call) -> Kernel::Result {
    const kernels::Dropout settings = sum.settings(call);
    return {{kernels::drop(settings, call.inputs[0], call.optional_input(1))},
            [settings](const Tensors& given) -> Kernel::Gradients {
              const at::Tensor& dy = given[0];
              return {kernels::drop(settings, dy), dy};
            }};
  };
  return Rewrite{found->inputs, {run, computed_times(matcher.graph(), node, found->inputs)}};
}

}  // namespace pipewright
