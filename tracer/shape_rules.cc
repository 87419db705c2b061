#include "tracer/shape_rules.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>
#include <absl/container/flat_hash_map.h>

#include <algorithm>

#include "tracer/graph.h"

namespace pipewright {
namespace {

using torch::jit::Stack;
using Rule = Tensors (*)(const Stack&);

bool has_tensor(const c10::IValue& argument) { return argument.isTensor() && argument.toTensor().defined(); }

// An optional weight or bias must have the input's dtype and these sizes.
void expect_like(const c10::IValue& argument, const at::Tensor& input, at::IntArrayRef sizes) {
  TORCH_CHECK(!has_tensor(argument) ||
              (argument.toTensor().sizes() == sizes && argument.toTensor().dtype() == input.dtype()));
}

at::Tensor with_sizes(const at::Tensor& like, at::IntArrayRef sizes) { return at::empty(sizes, like.options()); }

// (weight, indices, ...)
Tensors embedding(const Stack& arguments) {
  const at::Tensor& weight = arguments[0].toTensor();
  const at::Tensor& indices = arguments[1].toTensor();
  TORCH_CHECK(weight.dim() == 2 && (indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt));
  at::DimVector sizes(indices.sizes());
  sizes.push_back(weight.size(1));
  return {with_sizes(weight, sizes)};
}

// (input, normalized_shape, weight, ...)
Tensors layer_norm(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::DimVector shape = arguments[1].toDimVector();
  TORCH_CHECK(input.dim() >= std::ssize(shape) && input.sizes().slice(input.dim() - shape.size()).equals(shape));
  expect_like(arguments[2], input, shape);
  return {with_sizes(input, input.sizes())};
}

// (input, ...), where every other tensor has one element for each channel
Tensors channel_norm(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  for (size_t i = 1; i < arguments.size(); ++i) expect_like(arguments[i], input, {input.size(1)});
  return {at::empty(input.sizes(), input.options(), input.suggest_memory_format())};
}

// (query, key, value, mask, dropout, causal, scale, grouped)
Tensors attention(const Stack& arguments) {
  const at::Tensor& query = arguments[0].toTensor();
  const at::Tensor& key = arguments[1].toTensor();
  const at::Tensor& value = arguments[2].toTensor();
  TORCH_CHECK(query.dim() == 4 && key.dim() == 4 && key.sizes().slice(0, 3) == value.sizes().slice(0, 3));
  TORCH_CHECK(query.dtype() == key.dtype() && query.dtype() == value.dtype());
  TORCH_CHECK(query.size(0) == key.size(0) && query.size(3) == key.size(3));
  TORCH_CHECK(arguments[7].toBool() ? query.size(1) % std::max<int64_t>(key.size(1), 1) == 0
                                    : query.size(1) == key.size(1));
  if (has_tensor(arguments[3])) {
    TORCH_CHECK(at::is_expandable_to(arguments[3].toTensor().sizes(),
                                     {query.size(0), query.size(1), query.size(2), key.size(2)}));
  }
  return {with_sizes(query, {query.size(0), query.size(1), query.size(2), value.size(3)})};
}

// (input, target, class weights, reduction, ...)
Tensors classification_loss(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& target = arguments[1].toTensor();
  TORCH_CHECK(input.dim() >= 2);
  at::DimVector rows(input.sizes());
  rows.erase(rows.begin() + 1);
  TORCH_CHECK(target.is_floating_point() ? target.sizes() == input.sizes() && target.dtype() == input.dtype()
                                         : target.sizes().equals(rows) && target.scalar_type() == at::kLong);
  expect_like(arguments[2], input, {input.size(1)});
  if (arguments[3].toInt() != at::Reduction::None) rows.clear();
  return {with_sizes(input, rows)};
}

// (input, state or states, weights, has biases, layers, dropout, train, bidirectional, batch first)
Tensors recurrent(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const Tensors states = flatten_tensors({&arguments[1], 1});
  const Tensors weights = flatten_tensors({&arguments[2], 1});
  const int64_t directions = arguments[7].toBool() ? 2 : 1;
  const bool batch_first = arguments[8].toBool();
  TORCH_CHECK(input.dim() == 3 && input.size(2) == weights.at(0).size(1) && input.dtype() == weights[0].dtype());

  const int64_t batch = input.size(batch_first ? 0 : 1);
  const at::Tensor output =
      with_sizes(input, {input.size(batch_first ? 1 : 0), batch, directions * states.at(0).size(2)});
  Tensors results{batch_first ? output.transpose(0, 1) : output};
  for (const at::Tensor& state : states) {
    TORCH_CHECK(state.size(0) == arguments[4].toInt() * directions && state.size(1) == batch);
    results.push_back(with_sizes(input, state.sizes()));
  }
  return results;
}

// (input, weight, bias, stride, padding, dilation, groups), or if transposed
// (input, weight, bias, stride, padding, output padding, groups, dilation)
template <bool kTransposed>
Tensors convolution(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  const int64_t groups = arguments[6].toInt();
  const int64_t inputs = kTransposed ? weight.size(0) : weight.size(1) * groups;
  const int64_t outputs = kTransposed ? weight.size(1) * groups : weight.size(0);
  TORCH_CHECK(input.dim() == weight.dim() && input.size(1) == inputs && input.dtype() == weight.dtype());
  expect_like(arguments[2], input, {outputs});

  at::DimVector sizes{input.size(0), outputs};
  for (int64_t axis = 2; axis < input.dim(); ++axis) {
    const auto setting = [&](int argument) {
      const at::DimVector numbers = arguments[argument].toDimVector();
      TORCH_CHECK(numbers.size() == 1 || std::ssize(numbers) == input.dim() - 2);
      return numbers[numbers.size() == 1 ? 0 : axis - 2];
    };
    const int64_t length = input.size(axis);
    const int64_t stride = setting(3);
    const int64_t reach = setting(kTransposed ? 7 : 5) * (weight.size(axis) - 1) + 1;
    if (arguments[4].isString()) {
      TORCH_CHECK(stride == 1);
      sizes.push_back(arguments[4].toStringRef() == "same" ? length : length - reach + 1);
    } else if (kTransposed) {
      sizes.push_back((length - 1) * stride - 2 * setting(4) + reach + setting(5));
    } else {
      TORCH_CHECK(stride > 0 && length + 2 * setting(4) >= reach);
      sizes.push_back((length + 2 * setting(4) - reach) / stride + 1);
    }
    TORCH_CHECK(sizes.back() > 0);
  }
  return {at::empty(sizes, input.options(), input.suggest_memory_format())};
}

// Activations whose result is like their input, and those that overwrite it.
Tensors like_input(const Stack& arguments) { return {at::empty_like(arguments[0].toTensor())}; }
Tensors input_itself(const Stack& arguments) { return {arguments[0].toTensor()}; }

Rule rule_for(const OperatorInfo& op) {
  static const auto& rules = *new absl::flat_hash_map<std::string_view, Rule>{
      {"embedding", embedding},
      {"layer_norm", layer_norm},
      {"rms_norm", layer_norm},
      {"batch_norm", channel_norm},
      {"instance_norm", channel_norm},
      {"group_norm", channel_norm},
      {"scaled_dot_product_attention", attention},
      {"cross_entropy_loss", classification_loss},
      {"nll_loss_nd", classification_loss},
      {"lstm", recurrent},
      {"gru", recurrent},
      {"rnn_tanh", recurrent},
      {"rnn_relu", recurrent},
      {"conv1d", convolution<false>},
      {"conv2d", convolution<false>},
      {"conv3d", convolution<false>},
      {"conv_transpose1d", convolution<true>},
      {"conv_transpose2d", convolution<true>},
      {"conv_transpose3d", convolution<true>},
      {"relu", like_input},
      {"relu6", like_input},
      {"hardtanh", like_input},
      {"hardswish", like_input},
      {"log_sigmoid", like_input},
      {"relu_", input_itself},
      {"relu6_", input_itself},
      {"hardtanh_", input_itself},
      {"hardswish_", input_itself},
  };
  const std::string& overload = op.handle.schema().overload_name();
  const auto found = rules.find(op.builtin);
  return found == rules.end() || overload == "out" || overload == "data" ? nullptr : found->second;
}

}  // namespace

bool apply_shape_rule(const OperatorInfo& op, Stack& stack) {
  const Rule rule = rule_for(op);
  if (rule == nullptr) return false;
  const bool differentiable =
      at::GradMode::is_enabled() &&
      std::ranges::any_of(flatten_tensors(stack), [](const auto& t) { return t.defined() && t.requires_grad(); });
  const Tensors results = rule(stack);
  stack.clear();
  for (const at::Tensor& result : results) stack.emplace_back(result.set_requires_grad(differentiable));
  return true;
}

}  // namespace pipewright
