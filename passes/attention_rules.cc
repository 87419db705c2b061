// On a CPU, attention in fp32 has a kernel of its own. On a GPU, the rule only helps LibTorch to its best one.
#include <ATen/ATen.h>

#include <cmath>

#include "ir/operators.h"
#include "kernels/attention.h"
#include "kernels/gpu_attention.h"
#include "passes/matcher.h"

namespace pipewright {
namespace {

bool can_drop(const Matcher& matcher, double probability) {
  return probability == 0 || (matcher.may_draw() && probability > 0 && probability < 1);
}

// Returns the keys or values from before each head was repeated for a group of queries, which the kernel does not need.
ValueId before_repeating(const Matcher& matcher, const Node& attention, ValueId repeated) {
  const at::IntArrayRef sizes = matcher.type(repeated).sizes;
  const Node* node = matcher.before(attention, repeated);
  if (applies(node, "repeat_interleave") && node->inputs.size() == 1 && node->arguments[2].isInt())
    return (node->arguments[2].toInt() + 4) % 4 == 1 ? node->inputs[0] : repeated;
  if (node == nullptr || node->op->definition->movement != Movement::kReshape) return repeated;

  // The other way merges the heads with an axis of stride 0, whichever views have added that.
  TensorType wanted = matcher.type(node->inputs[0]);
  if (wanted.strides.size() != 5 || wanted.strides[2] != 0 || wanted.sizes[0] != sizes[0] ||
      at::IntArrayRef(wanted.sizes).slice(3) != sizes.slice(2)) {
    return repeated;
  }
  wanted.sizes.erase(wanted.sizes.begin() + 2);
  wanted.strides.erase(wanted.strides.begin() + 2);
  for (node = matcher.before(attention, node->inputs[0]);
       node != nullptr && node->is_view && !node->is("detach") && !node->is("as_strided");
       node = matcher.before(attention, node->inputs[0])) {
    const TensorType& source = matcher.type(node->inputs[0]);
    if (source.dtype == wanted.dtype && source.same_view(wanted)) return node->inputs[0];
  }
  return repeated;
}

bool has_plain_heads(const Matcher& matcher, const Node& node) {
  const at::IntArrayRef query = matcher.type(node.inputs[0]).sizes;
  const at::IntArrayRef key = matcher.type(node.inputs[1]).sizes;
  const at::IntArrayRef value = matcher.type(node.inputs[2]).sizes;
  return query.size() == 4 && key.size() == 4 && value.size() == 4 && key.slice(0, 3) == value.slice(0, 3) &&
         query[0] == key[0] && query[1] % key[1] == 0;
}

// Autocast's casts come after the repeating. A kernel that `casts` makes them itself.
ValueIds with_grouped_keys(const Matcher& matcher, const Node& node, bool casts) {
  ValueIds inputs = node.inputs;
  for (const int input : {1, 2}) {
    const Node* cast = matcher.before(node, inputs[input]);
    const ValueId repeated =
        casts && cast != nullptr && is_cast(matcher.graph(), *cast) ? cast->inputs[0] : inputs[input];
    if (const ValueId grouped = before_repeating(matcher, node, repeated); grouped != repeated) inputs[input] = grouped;
  }
  return matcher.type(inputs[1]).sizes[1] == matcher.type(inputs[2]).sizes[1] ? inputs : node.inputs;
}

}  // namespace

// The arguments are (query, key, value, mask, dropout, causal, scale, grouped).
std::optional<Rewrite> match_attention(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "scaled_dot_product_attention") || !matcher.all_are(std::span(node.inputs).first(3), at::kFloat))
    return std::nullopt;
  const at::IntArrayRef query = matcher.type(node.inputs[0]).sizes;
  const double probability = node.arguments[4].toDouble();
  const bool causal = node.arguments[5].toBool();
  const std::span<const ValueId> mask = std::span(node.inputs).subspan(3);
  const bool covered = has_plain_heads(matcher, node) && can_drop(matcher, probability) &&
                       (matcher.all_are(mask, at::kBool) || matcher.all_are(mask, at::kFloat)) &&
                       (mask.empty() || (!causal && !matcher.type(mask[0]).requires_grad));
  if (!covered) return std::nullopt;

  const double scale = node.arguments[6].toOptional<double>().value_or(1 / std::sqrt(query[3]));
  const Split* split = matcher.graph().split_of(result_of(node));
  const bool has_some_heads = split != nullptr && split->axis == 1;
  const int64_t first_head = has_some_heads ? split->ranges_of(matcher.graph().share)[0].begin : 0;
  const int64_t other_heads = has_some_heads ? split->size() - query[1] : 0;
  const auto run = [=, draw = node.draw.value()](const Kernel::Call& call) -> Kernel::Result {
    const kernels::Attention attention{call.inputs[0],
                                       call.inputs[1],
                                       call.inputs[2],
                                       call.optional_input(3),
                                       causal,
                                       scale,
                                       {probability, call.random.child(draw).value},
                                       call.live_rows.front(),
                                       first_head,
                                       other_heads};
    return {{attention.forward()}, [attention](const Tensors& given) -> Kernel::Gradients {
              const at::Tensor& dy = given[0];
              const auto [dquery, dkey, dvalue] = attention.backward(dy);
              return {dquery, dkey, dvalue};
            }};
  };
  return Rewrite{with_grouped_keys(matcher, node, /*casts=*/false),
                 {.run = run,
                  .tasks = fused_tasks(matcher.graph(), node, node.inputs),
                  .live_rows_of = {result_of(node)},
                  .needs_contents = true}};
}

// Each of LibTorch's kernels has its own dropout masks, so attention with dropout stays as it is.
std::optional<Rewrite> match_gpu_attention(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "scaled_dot_product_attention") || node.inputs.size() != 4) return std::nullopt;
  const bool covered = matcher.all_are(std::span(node.inputs).first(3), matcher.type(result_of(node)).dtype) &&
                       has_plain_heads(matcher, node) && node.arguments[4].toDouble() == 0 &&
                       !node.arguments[5].toBool() &&
                       matcher.graph().values[node.inputs[3]].source == Value::Source::kKnown;
  if (!covered) return std::nullopt;

  const auto run = [scale = node.arguments[6].toOptional<double>()](const Kernel::Call& call) -> Kernel::Result {
    const kernels::GpuAttention attention({call.inputs[0], call.inputs[1], call.inputs[2]},
                                          call.mask_form == MaskForm::kGeneral ? call.inputs[3] : at::Tensor(),
                                          call.mask_form == MaskForm::kCausal, scale, call.wanted.any());
    return {{attention.output()}, [attention](const Tensors& given) -> Kernel::Gradients {
              const std::vector<at::Tensor> gradients = attention.backward(given[0]);
              return {gradients.begin(), gradients.end()};
            }};
  };
  return Rewrite{with_grouped_keys(matcher, node, /*casts=*/true),
                 {.run = run,
                  .tasks = fused_tasks(matcher.graph(), node, node.inputs),
                  .takes_mask_form = true,
                  .needs_contents = true}};
}

}  // namespace pipewright
