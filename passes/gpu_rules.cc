// On a GPU, LibTorch has a good kernel for each operator. So these rules take only patterns of several.
#include "kernels/gpu/fusions.h"
#include "passes/matcher.h"

namespace pipewright {
namespace {

namespace gpu = kernels::gpu;

// `make_run` is given the dtype of the result.
template <class MakeRun>
std::optional<Rewrite> fuse(const Matcher& matcher, const Node& node, const ValueIds& inputs, MakeRun make_run) {
  const auto is_covered = [&](ValueId value) {
    return gpu::takes(matcher.type(value).dtype) && matcher.all_are({&value, 1}, matcher.type(value).dtype);
  };
  if (!std::ranges::all_of(inputs, is_covered) || !is_covered(result_of(node))) return std::nullopt;
  return Rewrite{inputs,
                 {make_run(matcher.type(result_of(node)).dtype), computed_times(matcher.graph(), node, inputs)},
                 nullptr,
                 {},
                 /*casts=*/true};
}

bool is_row(const Matcher& matcher, ValueId row, ValueId of) {
  return !matcher.type(of).sizes.empty() && matcher.type(row).sizes == at::DimVector{matcher.type(of).sizes.back()};
}

}  // namespace

std::optional<Rewrite> match_gpu_activation(const Matcher& matcher, const Node& node) {
  const std::optional<GatedActivation> found = gated_activation_at(matcher, node);
  if (!found) return std::nullopt;
  ValueIds inputs = found->inputs;
  const bool gated = inputs.size() > 1;
  // A bias that follows a matmul is left to the linear rule, which adds it at no cost.
  const Node* sum = matcher.only_for(node, inputs[0]);
  const bool biased = sum != nullptr && matcher.is_sum(*sum) && is_row(matcher, sum->inputs[1], sum->inputs[0]) &&
                      !match_linear(matcher, *sum);
  if (biased) {
    inputs[0] = sum->inputs[0];
    inputs.push_back(sum->inputs[1]);
  } else if (!applies(&node, "mul")) {
    return std::nullopt;
  }
  return fuse(matcher, node, inputs, [=, kind = found->kind](at::ScalarType dtype) {
    return [=](const Kernel::Call& call) -> Kernel::Result {
      const gpu::BiasActivation fused{kind, call.inputs[0], biased ? call.inputs.back() : at::Tensor(),
                                      gated ? call.inputs[1] : at::Tensor()};
      return {{fused.forward(dtype)}, [=](const Tensors& given) -> Kernel::Gradients {
                const at::Tensor& dy = given[0];
                const auto [dx, dbias, dgate] = fused.backward(dy);
                return {dx, gated ? dgate : dbias, dbias};
              }};
    };
  });
}

// Dropout is worth fusing even alone, since the kernel stores no mask.
std::optional<Rewrite> match_gpu_dropout(const Matcher& matcher, const Node& node) {
  const std::optional<DroppedSum> sum = dropped_sum_at(matcher, node);
  if (!sum || sum->probability == 0) return std::nullopt;
  return fuse(matcher, node, sum->inputs, [&](at::ScalarType dtype) {
    return [dtype, sum = *sum](const Kernel::Call& call) -> Kernel::Result {
      const kernels::Dropout settings = sum.settings(call);
      return {{gpu::drop(settings, call.inputs[0], call.optional_input(1), dtype)},
              [settings, own = call.inputs[0].scalar_type(),
               other = call.inputs.back().scalar_type()](const Tensors& given) -> Kernel::Gradients {
                const at::Tensor& dy = given[0];
                return {gpu::drop(settings, dy, {}, own), dy.to(other)};
              }};
    };
  });
}

// Matches only where nothing else uses the sum, as in a post-norm block.
std::optional<Rewrite> match_gpu_norm(const Matcher& matcher, const Node& node) {
  const std::optional<kernels::Norm> norm = norm_at(node);
  const Node* last = norm ? matcher.only_for(node, matcher.before_widening(node, node.inputs[0])) : nullptr;
  const std::optional<DroppedSum> sum = last != nullptr ? dropped_sum_at(matcher, *last) : std::nullopt;
  if (!sum || sum->inputs.size() != 2 || !is_row(matcher, node.inputs[1], node.inputs[0])) return std::nullopt;
  ValueIds inputs = sum->inputs;
  for (const ValueId input : std::span(node.inputs).subspan(1)) inputs.push_back(matcher.before_widening(node, input));
  return fuse(matcher, node, inputs, [&](at::ScalarType dtype) {
    return [dtype, sum = *sum, norm = *norm](const Kernel::Call& call) -> Kernel::Result {
      gpu::ResidualNorm fused(sum.settings(call), norm, call.inputs[2]);
      return {{fused.forward(call.inputs[0], call.inputs[1], call.optional_input(3), dtype)},
              [fused](const Tensors& given) -> Kernel::Gradients {
                const at::Tensor& dy = given[0];
                const auto [dx, dresidual, dweight, dbias] = fused.backward(dy);
                return {dx, dresidual, dweight, dbias};
              }};
    };
  });
}

}  // namespace pipewright
