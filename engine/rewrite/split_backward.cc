#include "engine/rewrite/split_backward.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "engine/rewrite/passes.h"
#include "tracer/backward_node.h"

namespace pipewright {
namespace {

using HandOver = std::function<void(AddGradient)>;

at::Tensor run_untracked(const Node& node, const Tensors& inputs) {
  const at::NoGradGuard untracked;
  torch::jit::Stack stack = node.bind(inputs);
  node.op->handle.callBoxed(stack);
  // A product over several axes comes back as a view, and a view cannot be given a history of its own.
  return stack.front().toTensor().tensor_data();
}

at::Tensor as_rows(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }

at::Tensor optional_input(const Tensors& inputs, int index) {
  return index < std::ssize(inputs) ? inputs[index] : at::Tensor();
}

// y = x w' + b if `kTransposed`, as in linear, or else y = x w + b.
template <int kInput, int kWeight, int kBias, bool kTransposed>
at::Tensor product(const Node& node, Tensors inputs, HandOver hand_over) {
  const at::Tensor input = inputs[kInput];
  const at::Tensor bias = optional_input(inputs, kBias);
  at::Tensor output = run_untracked(node, inputs);
  auto backward = [x = input.detach(), w = inputs[kWeight], hand_over = std::move(hand_over),
                   needs_x = input.requires_grad(),
                   needs_bias = bias.requires_grad()](Gradients gradients) -> Gradients {
    if (!gradients[0].defined()) return Gradients(2);
    const at::Tensor dy = as_rows(gradients[0]);
    Gradients result(2);
    if (needs_x) result[0] = at::mm(dy, kTransposed ? w : w.t()).view(x.sizes());
    if (needs_bias) result[1] = dy.sum(0);
    hand_over([dy, x](const at::Tensor& sum, bool empty) {
      const at::Tensor rows = as_rows(x);
      sum.addmm_(kTransposed ? dy.t() : rows.t(), kTransposed ? rows : dy, empty ? 0 : 1);
    });
    return result;
  };
  attach_backward({&output, 1}, Tensors{input, bias}, std::move(backward));
  return output;
}

// (weight, indices, padding index, scale by frequency, sparse)
at::Tensor embedding(const Node& node, Tensors inputs, HandOver hand_over) {
  at::Tensor output = run_untracked(node, inputs);
  auto backward = [indices = inputs[1], padding = node.arguments[2].toInt(),
                   hand_over = std::move(hand_over)](Gradients gradients) {
    if (!gradients[0].defined()) return Gradients();
    hand_over([dy = std::move(gradients[0]), indices, padding](const at::Tensor& sum, bool empty) {
      if (empty) sum.zero_();
      const at::Tensor ids = indices.reshape({-1});
      sum.index_add_(0, ids, padding < 0 ? as_rows(dy) : as_rows(dy).masked_fill(ids.eq(padding).unsqueeze(1), 0));
    });
    return Gradients();
  };
  attach_backward({&output, 1}, {}, std::move(backward));
  return output;
}

// (input, weight, bias, stride, padding, dilation, groups), or if transposed
// (input, weight, bias, stride, padding, output padding, groups, dilation)
template <bool kTransposed>
at::Tensor convolution(const Node& node, Tensors inputs, HandOver hand_over) {
  const at::Tensor input = inputs[0];
  const at::Tensor bias = optional_input(inputs, 2);
  at::Tensor output = run_untracked(node, inputs);
  const auto differentiate = [&node, x = input.detach(), w = inputs[1]](const at::Tensor& dy,
                                                                        std::array<bool, 3> wanted) {
    const auto setting = [&](int argument) { return node.arguments[argument].toDimVector(); };
    const int64_t channels = dy.size(1);
    return at::convolution_backward(dy, x, w, at::IntArrayRef(channels), setting(3), setting(4),
                                    setting(kTransposed ? 7 : 5), kTransposed,
                                    kTransposed ? setting(5) : at::DimVector{0}, node.arguments[6].toInt(), wanted);
  };
  auto backward = [differentiate, hand_over = std::move(hand_over), needs_x = input.requires_grad(),
                   needs_bias = bias.requires_grad()](Gradients gradients) -> Gradients {
    if (!gradients[0].defined()) return Gradients(2);
    const at::Tensor dy = gradients[0].contiguous(gradients[0].suggest_memory_format());
    Gradients result(2);
    if (needs_x) result[0] = std::get<0>(differentiate(dy, {true, false, false}));
    if (needs_bias) result[1] = dy.flatten(2).sum({0, 2});
    hand_over([differentiate, dy](const at::Tensor& sum, bool empty) {
      const at::Tensor gradient = std::get<1>(differentiate(dy, {false, true, false}));
      empty ? sum.copy_(gradient) : sum.add_(gradient);
    });
    return result;
  };
  attach_backward({&output, 1}, Tensors{input, bias}, std::move(backward));
  return output;
}

std::optional<SplitBackward> match(const Graph& graph, const Node& node) {
  const auto axes = [&](size_t input) {
    return input < node.inputs.size() ? graph.type(node.inputs[input]).sizes.size() : 0;
  };

  const auto is_bias = [&](size_t input) {
    return axes(input) == 1 && graph.type(node.inputs[input]).sizes[0] == graph.type(node.outputs[0]).sizes.back();
  };
  if (node.is("linear") && axes(1) == 2 && (node.inputs.size() == 2 || is_bias(2)))
    return {{1, product<0, 1, 2, true>}};
  if ((node.is("matmul") || node.is("mm")) && axes(1) == 2) return {{1, product<0, 1, 2, false>}};
  if (is_product_with_bias(graph, node)) return {{2, product<1, 2, 0, false>}};
  if (node.is("embedding") && !node.arguments[3].toBool()) return {{0, embedding}};
  if (axes(0) != axes(1) || node.arguments.size() < 7 || node.arguments[4].isString()) return std::nullopt;
  if (node.is("conv1d") || node.is("conv2d") || node.is("conv3d")) return {{1, convolution<false>}};
  if (node.is("conv_transpose1d") || node.is("conv_transpose2d") || node.is("conv_transpose3d"))
    return {{1, convolution<true>}};
  return std::nullopt;
}

}  // namespace

std::optional<SplitBackward> split_backward_of(const Graph& graph, const Node& node) {
  if (!node.grad_mode || node.autocast || !node.writes.empty() || node.outputs.size() != 1) return std::nullopt;
  const std::optional<SplitBackward> split = match(graph, node);
  if (!split) return std::nullopt;
  const Value& weight = graph.values[node.inputs[split->weight]];
  const bool dense = std::ranges::all_of(node.inputs, [&](ValueId input) {
    const TensorType& type = graph.type(input);
    return type.strides.size() == type.sizes.size() && type.numel() > 0;
  });
  const bool covered = weight.source == Value::Source::kParameter && weight.type.requires_grad &&
                       at::isFloatingType(weight.type.dtype) && dense;
  return covered ? split : std::nullopt;
}

}  // namespace pipewright
