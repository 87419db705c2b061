// These rules fuse convolutions and batch norm. Both take fp32 images channels-last, whatever layout was recorded.
#include <ATen/ATen.h>

#include "kernels/batch_norm.h"
#include "kernels/convolution.h"
#include "passes/matcher.h"

namespace pipewright {
namespace {

Kernel::Result run_convolution(const kernels::Convolution& convolution, const Kernel::Call& call) {
  const at::Tensor x = kernels::Convolution::laid_out(call.inputs[0]);
  const at::Tensor& w = call.inputs[1];
  const auto backward = [&convolution, x, w, needs_x = call.wanted[0]](const Tensors& given) -> Kernel::Gradients {
    const at::Tensor& gradient = given[0];
    const at::Tensor dy = kernels::Convolution::laid_out(gradient);
    return {needs_x ? convolution.x_gradient(x, w, dy) : at::Tensor(),
            [&convolution, x, w, dy](const at::Tensor& sum, bool empty) {
              convolution.add_w_gradient(sum, empty, x, w, dy);
            },
            [dy](const at::Tensor& sum, bool empty) { kernels::Convolution::add_bias_gradient(sum, empty, dy); }};
  };
  return {{convolution.forward(x, w, call.optional_input(2))}, backward};
}

// The inputs are x, weight, bias, and perhaps the running mean and variance, whose new values follow the output.
Kernel::Result run_batch_norm(double momentum, double epsilon, bool relu, const Kernel::Call& call) {
  const kernels::BatchNorm norm(call.inputs[0], call.inputs[1], call.inputs[2], epsilon, relu);
  Tensors outputs{norm.forward()};
  if (call.inputs.size() > 3) {
    outputs.push_back(call.inputs[3].lerp(norm.mean(), momentum));
    outputs.push_back(call.inputs[4].lerp(norm.unbiased_variance(), momentum));
  }
  return {outputs, [norm](const Tensors& given) -> Kernel::Gradients {
            const at::Tensor& dy = given[0];
            const auto [x, weight, bias] = norm.backward(dy);
            return {x, weight, bias};
          }};
}

}  // namespace

// The arguments are (input, weight, bias, stride, padding, dilation, groups), or if transposed
// (input, weight, bias, stride, padding, output padding, groups, dilation).
std::optional<Rewrite> match_convolution(const Matcher& matcher, const Node& node) {
  const bool transposed =
      applies(&node, "conv_transpose1d") || applies(&node, "conv_transpose2d") || applies(&node, "conv_transpose3d");
  if (!transposed && !applies(&node, "conv1d") && !applies(&node, "conv2d") && !applies(&node, "conv3d"))
    return std::nullopt;
  const TensorType& x = matcher.type(node.inputs[0]);
  const bool covered = at::isFloatingType(x.dtype) && matcher.all_are(node.inputs, x.dtype) &&
                       x.sizes.size() == matcher.type(node.inputs[1]).sizes.size() && !node.arguments[4].isString();
  if (!covered) return std::nullopt;

  const auto by_axis = [&](int argument) {
    std::vector<int64_t> values = node.arguments[argument].toIntVector();
    values.resize(x.sizes.size() - 2, values.front());
    return values;
  };
  const kernels::Convolution convolution{
      .stride = by_axis(3),
      .padding = by_axis(4),
      .dilation = by_axis(transposed ? 7 : 5),
      .output_padding = transposed ? by_axis(5) : std::vector<int64_t>(x.sizes.size() - 2),
      .groups = node.arguments[6].toInt(),
      .transposed = transposed};
  return Rewrite{node.inputs,
                 {.run = std::bind_front(run_convolution, convolution),
                  .tasks = fused_tasks(matcher.graph(), node, node.inputs),
                  .needs_contents = true}};
}

// The arguments are (input, weight, bias, running mean, running variance, training, momentum, epsilon, cuDNN).
std::optional<Rewrite> match_batch_norm(const Matcher& matcher, const Node& node) {
  const bool relu = applies(&node, "relu");
  const Node* norm = relu ? matcher.only_for(node, node.inputs[0]) : &node;
  if (norm == nullptr || !norm->is("batch_norm") || (relu && norm->outputs[0] != node.inputs[0])) return std::nullopt;
  const TensorType& x = matcher.type(norm->inputs[0]);
  const bool whole_statistics = norm->write_through_view() == nullptr;
  const bool covered = norm->arguments[5].toBool() && x.sizes.size() == 4 && x.numel() > x.sizes[1] &&
                       matcher.all_are(norm->inputs, at::kFloat) && norm->input_for(2) == 2 &&
                       norm->inputs.size() != 4 && norm->outputs.size() == norm->inputs.size() - 2 && whole_statistics;
  if (!covered) return std::nullopt;
  Rewrite rewrite{
      norm->inputs,
      {.run = std::bind_front(run_batch_norm, norm->arguments[6].toDouble(), norm->arguments[7].toDouble(), relu),
       .tasks = fused_tasks(matcher.graph(), *norm, norm->inputs),
       .needs_contents = true},
      norm,
      norm->outputs};
  if (relu) rewrite.outputs[0] = result_of(node);
  return rewrite;
}

}  // namespace pipewright
