#include "ir/operators.h"

#include <ATen/ATen.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Reduction.h>
#include <absl/container/flat_hash_map.h>
#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "ir/axis_rules.h"

namespace pipewright {
namespace {

using torch::jit::Stack;
using namespace axis_rules;  // NOLINT(google-build-using-namespace): the table below names most of them.

double number(int64_t count) { return static_cast<double>(count); }

// The matrix product has `results` elements in that many columns, and each is a sum of `terms` products.
Arithmetic product(int64_t results, int64_t columns, int64_t terms, Arithmetic::Kind kind = Arithmetic::Kind::kMatmul) {
  if (results == 0 || terms == 0) return {};
  const double harmonic_mean = 3 / (number(columns) / number(results) + 1 / number(columns) + 1 / number(terms));
  return {2 * number(results) * number(terms), kind, harmonic_mean};
}

bool has_tensor(const c10::IValue& argument) { return argument.isTensor() && argument.toTensor().defined(); }

// An optional weight or bias must have the input's dtype and these sizes.
void expect_like(const c10::IValue& argument, const at::Tensor& input, at::IntArrayRef sizes) {
  TORCH_CHECK(!has_tensor(argument) ||
              (argument.toTensor().sizes() == sizes && argument.toTensor().dtype() == input.dtype()));
}

// A norm also takes fp32 weights for a 16-bit input.
void expect_norm_weight(const c10::IValue& argument, const at::Tensor& input, at::IntArrayRef sizes) {
  const bool is_mixed = has_tensor(argument) && argument.toTensor().scalar_type() == at::kFloat &&
                        at::isReducedFloatingType(input.scalar_type());
  expect_like(argument, is_mixed ? argument.toTensor() : input, sizes);
}

at::Tensor with_sizes(const at::Tensor& like, at::IntArrayRef sizes) { return at::empty(sizes, like.options()); }

// The arguments are (weight, indices, ...).
Tensors embedding_shape(const Stack& arguments) {
  const at::Tensor& weight = arguments[0].toTensor();
  const at::Tensor& indices = arguments[1].toTensor();
  TORCH_CHECK(weight.dim() == 2 && (indices.scalar_type() == at::kLong || indices.scalar_type() == at::kInt));
  at::DimVector sizes(indices.sizes());
  sizes.push_back(weight.size(1));
  return {with_sizes(weight, sizes)};
}

std::optional<Axes> embedding_axes(const OperatorView& op) {
  // Scaling by frequency counts each index over the whole input.
  if (op.argument(3).toBool()) return std::nullopt;
  return Axes{{{kWhole, kColumns}, counted(rank(op.input(1)))}, joined(counted(rank(op.input(1))), {kColumns})};
}

// An embedding reads only the rows that it looks up.
double embedding_traffic(const OperatorView& op, double /*bytes*/, bool /*fused*/) {
  return 2 * number(op.result().bytes());
}

// The arguments are (input, normalized_shape, weight, ...).
Tensors layer_norm_shape(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::DimVector shape = arguments[1].toDimVector();
  TORCH_CHECK(input.dim() >= std::ssize(shape) && input.sizes().slice(input.dim() - shape.size()).equals(shape));
  expect_norm_weight(arguments[2], input, shape);
  return {with_sizes(input, input.sizes())};
}

std::optional<Axes> layer_norm_axes(const OperatorView& op) {
  const Labels normalized(op.argument(1).toListRef().size(), kWhole);
  const Labels labels = joined(counted(rank(op.result()) - std::ssize(normalized)), normalized);
  return Axes{{labels, normalized, normalized}, labels};
}

// The arguments are (input, ...), where every other tensor has one element for each channel.
Tensors channel_norm_shape(const Stack& arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  for (size_t i = 1; i < arguments.size(); ++i) expect_norm_weight(arguments[i], input, {input.size(1)});
  return {at::empty(input.sizes(), input.options(), input.suggest_memory_format())};
}

// The arguments are (input, weight, bias, running mean, running variance, training, ...).
std::optional<Axes> batch_norm_axes(const OperatorView& op) {
  Labels labels = op.argument(5).toBool() ? whole_after({}, op.result()) : counted(rank(op.result()));
  labels[1] = kColumns;
  return Axes{{labels, {kColumns}, {kColumns}, {kColumns}, {kColumns}}, labels};
}

// Group norm and instance norm take their statistics within each example.
std::optional<Axes> example_norm_axes(const OperatorView& op) {
  const Labels labels = whole_after({kRows}, op.result());
  return Axes{{labels, {kWhole}, {kWhole}, {kWhole}, {kWhole}}, labels};
}

// The arguments are (query, key, value, mask, dropout, causal, scale, grouped).
Tensors attention_shape(const Stack& arguments) {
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

std::optional<Axes> attention_axes(const OperatorView& op) {
  Labels batch = counted(rank(op.result()) - 2);
  const bool is_grouped = op.argument(7).toBool();
  if (is_grouped && !batch.empty()) batch.back() = kWhole;
  // A causal mask follows from the position of each query.
  const Labels queries = joined(batch, {op.argument(5).toBool() ? kWhole : kRows, kWhole});
  const Labels keys = joined(batch, {kWhole, kWhole});
  return Axes{{queries, keys, keys, broadcast_from(queries, op, 3)}, queries};
}

// A causal kernel skips the blocks above the diagonal.
Arithmetic attention_arithmetic(const OperatorView& op) {
  constexpr double kBlock = 64;
  const double keys = number(op.input(1).sizes.end()[-2]);
  const double seen = op.argument(5).toBool() ? std::min(keys, (keys + kBlock) / 2) : keys;
  return {4 * number(op.result().numel()) * seen, Arithmetic::Kind::kAttention, keys};
}

// The arguments are (input, target, class weights, reduction, ...).
Tensors classification_loss_shape(const Stack& arguments) {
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

std::optional<Axes> classification_loss_axes(const OperatorView& op) {
  if (rank(op.input(0)) < 2) return std::nullopt;
  const Labels rows = counted(rank(op.input(0)) - 1);
  Labels logits = rows;
  logits.insert(logits.begin() + 1, kWhole);
  const Labels& target = rank(op.input(1)) == rank(op.input(0)) ? logits : rows;
  return with_reduction(op, {{logits, target, {kWhole}}, rows});
}

// The arguments are (log-probabilities by time, row and class, targets, their lengths, the targets' lengths, ...).
std::optional<Axes> ctc_loss_axes(const OperatorView& op) {
  const bool is_packed = rank(op.input(1)) == 1;
  Axes axes{{{kWhole, kRows, kWhole}, is_packed ? Labels{kWhole} : Labels{kRows, kWhole}, {kRows}, {kRows}}, {kRows}};
  if (is_packed) axes.packed = 1;
  return with_reduction(op, std::move(axes));
}

// The arguments are (input, state or states, weights, has biases, layers, dropout, train, bidirectional, batch first).
Tensors recurrent_shape(const Stack& arguments) {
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

std::optional<Axes> recurrent_axes(const OperatorView& op) {
  const Labels states{kWhole, kRows, kWhole};
  Axes axes{.result = op.argument(8).toBool() ? Labels{kRows, kWhole, kWhole} : states, .later_results = states};
  for (int i = 0; const Node::Slot& slot : op.node.slots) {
    axes.inputs.push_back(slot.argument == 0   ? axes.result
                          : slot.argument == 1 ? states
                                               : whole_after({}, op.input(i)));
    ++i;
  }
  return axes;
}

// Each step multiplies a state by each weight.
Arithmetic recurrent_arithmetic(const OperatorView& op) {
  double weights = 0;
  for (int i = 1; i < std::ssize(op.node.inputs); ++i) {
    if (rank(op.input(i)) == 2) weights += number(op.input(i).numel());
  }
  const int64_t width = op.input(1).sizes.back();
  const int64_t rows = rank(op.input(1)) > 1 ? op.input(1).sizes.end()[-2] : 1;
  return {2 * weights * number(op.input(0).numel()) / number(std::max<int64_t>(op.input(0).sizes.back(), 1)),
          Arithmetic::Kind::kMatmul, product(rows * width, width, width).size};
}

// The arguments are (input, weight, bias, stride, padding, dilation, groups), or if transposed
// (input, weight, bias, stride, padding, output padding, groups, dilation).
template <bool kTransposed>
Tensors convolution_shape(const Stack& arguments) {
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

template <bool kTransposed>
std::optional<Axes> convolution_axes(const OperatorView& op) {
  if (rank(op.input(0)) != rank(op.input(1))) return std::nullopt;
  const bool is_grouped = op.argument(6).toInt() > 1;
  const int inputs = is_grouped ? kWhole : kSummed;
  const int outputs = is_grouped ? kWhole : kColumns;
  const Labels weight = kTransposed ? Labels{inputs, outputs} : Labels{outputs, inputs};
  return Axes{{whole_after({kRows, inputs}, op.input(0)), whole_after(weight, op.input(1)), {outputs}},
              whole_after({kRows, outputs}, op.result()),
              2};
}

template <bool kTransposed>
Arithmetic convolution_arithmetic(const OperatorView& op) {
  const int64_t filters = std::max<int64_t>(op.input(1).sizes[0], 1);
  return product((kTransposed ? op.input(0) : op.result()).numel(), filters, op.input(1).numel() / filters,
                 Arithmetic::Kind::kConvolution);
}

// An activation gives a result that is like its input, or overwrites that.
Tensors like_input(const Stack& arguments) { return {at::empty_like(arguments[0].toTensor())}; }
Tensors input_itself(const Stack& arguments) { return {arguments[0].toTensor()}; }

// The arguments are (input, weight, bias).
std::optional<Axes> linear_axes(const OperatorView& op) {
  const Labels rows = counted(rank(op.input(0)) - 1);
  const Labels result = joined(rows, {kColumns});
  return Axes{{joined(rows, {kSummed}), {kColumns, kSummed}, broadcast_from(result, op, 2)}, result, 2};
}

// The factors are the inputs from `kFirst` on. If that is 1, as in addmm, input 0 is added to their matrix product.
template <int kFirst>
std::optional<Axes> matmul_axes(const OperatorView& op) {
  // A vector has neither rows nor columns.
  const Labels rows = rank(op.input(kFirst)) > 1 ? Labels{kRows} : Labels();
  const Labels columns = rank(op.input(kFirst + 1)) > 1 ? Labels{kColumns} : Labels();
  const Labels batch = counted(rank(op.result()) - std::ssize(rows) - std::ssize(columns));
  Axes axes{.result = joined(joined(batch, rows), columns)};
  if (kFirst == 1) axes.inputs.push_back(broadcast_from(axes.result, op, *(axes.addend = 0)));
  axes.inputs.push_back(broadcast_from(joined(joined(batch, rows), {kSummed}), op, kFirst));
  axes.inputs.push_back(broadcast_from(joined(joined(batch, {kSummed}), columns), op, kFirst + 1));
  return axes;
}

template <int kFirst>
Arithmetic matmul_arithmetic(const OperatorView& op) {
  const TensorType& result = op.result();
  return product(result.numel(), result.sizes.empty() ? 1 : result.sizes.back(), op.input(kFirst).sizes.back());
}

// The arguments are (rows, a matrix for each group, where each group's rows end, bias, dtype). LibTorch pads a result's
// rows to 16 bytes.
Tensors grouped_matmul_shape(const Stack& arguments) {
  const at::Tensor& rows = arguments[0].toTensor();
  const at::Tensor& matrices = arguments[1].toTensor();
  TORCH_CHECK(rows.dim() == 2 && matrices.dim() == 3 && rows.size(1) == matrices.size(1) &&
              rows.dtype() == matrices.dtype());
  TORCH_CHECK(has_tensor(arguments[2]) && !has_tensor(arguments[3]) && arguments[4].isNone());
  TORCH_CHECK(matrices.size(2) * rows.element_size() % 16 == 0);
  return {with_sizes(rows, {rows.size(0), matrices.size(2)})};
}

// LibTorch's kernel passes over its memory this many times, and a fused one does so once.
template <int kPasses>
double passes(const OperatorView& /*op*/, double bytes, bool fused) {
  return fused ? bytes : kPasses * bytes;
}

struct Entry {
  std::string_view names;  // These are separated by spaces.
  OperatorDefinition definition;
};

using enum Combiner::Kind;
constexpr Linearity kInAll = Linearity::kInAll;
constexpr Linearity kInEach = Linearity::kInEach;

constexpr OperatorDefinition moving(Movement movement, decltype(OperatorDefinition::axes) axes = nullptr) {
  return {.axes = axes, .linearity = kInAll, .movement = movement};
}

// The columns are the operators' names, and their shape, axes, arithmetic, memory traffic, linearity and movement. The
// form that works in place has the same axes, linearity and movement, unless it is listed. Autocast is in precision.cc.
constexpr Entry kOperators[] = {
    {"linear", {nullptr, linear_axes, matmul_arithmetic<0>, nullptr, kInEach}},
    {"matmul mm bmm", {nullptr, matmul_axes<0>, matmul_arithmetic<0>, nullptr, kInEach}},
    {"addmm baddbmm", {nullptr, matmul_axes<1>, matmul_arithmetic<1>, nullptr, kInEach}},
    {"_grouped_mm", {grouped_matmul_shape, nullptr, matmul_arithmetic<0>}},
    {"mv dot", {.axes = matmul_axes<0>, .linearity = kInEach}},
    {"outer ger", {.axes = outer_axes, .linearity = kInEach}},
    {"einsum", {.axes = einsum_axes, .linearity = kInEach}},
    {"cdist", {.axes = distance_axes}},
    {"conv1d conv2d conv3d", {convolution_shape<false>, convolution_axes<false>, convolution_arithmetic<false>}},
    {"conv_transpose1d conv_transpose2d conv_transpose3d",
     {convolution_shape<true>, convolution_axes<true>, convolution_arithmetic<true>}},
    {"convolution conv_tbc", {.arithmetic = convolution_arithmetic<false>}},
    {"scaled_dot_product_attention", {attention_shape, attention_axes, attention_arithmetic}},
    {"lstm gru rnn_tanh rnn_relu", {recurrent_shape, recurrent_axes, recurrent_arithmetic}},
    {"rnn_tanh_cell rnn_relu_cell", {.arithmetic = recurrent_arithmetic}},
    {"embedding", {embedding_shape, embedding_axes, nullptr, embedding_traffic}},
    {"layer_norm rms_norm", {layer_norm_shape, layer_norm_axes}},
    {"batch_norm", {channel_norm_shape, batch_norm_axes, nullptr, passes<2>}},
    {"group_norm instance_norm", {channel_norm_shape, example_norm_axes}},
    {"cross_entropy_loss", {classification_loss_shape, classification_loss_axes, nullptr, passes<4>}},
    {"nll_loss_nd", {classification_loss_shape, classification_loss_axes}},
    {"nll_loss nll_loss2d", {.axes = classification_loss_axes}},
    {"mse_loss l1_loss smooth_l1_loss huber_loss kl_div binary_cross_entropy binary_cross_entropy_with_logits",
     {.axes = elementwise_loss_axes}},
    {"soft_margin_loss poisson_nll_loss margin_ranking_loss hinge_embedding_loss", {.axes = elementwise_loss_axes}},
    {"cosine_embedding_loss triplet_margin_loss multi_margin_loss multilabel_margin_loss", {.axes = row_loss_axes}},
    {"ctc_loss", {.axes = ctc_loss_axes}},
    {"softmax log_softmax", {.axes = named_axes, .traffic = passes<2>}},
    {"relu relu6 hardtanh hardswish log_sigmoid", {like_input, pointwise_axes}},
    {"relu_ relu6_ hardtanh_ hardswish_", {input_itself, pointwise_axes}},
    {"gelu", {.axes = pointwise_axes, .traffic = passes<3>}},
    {"tanh", {.axes = pointwise_axes, .traffic = passes<2>}},
    {"dropout", {.axes = pointwise_axes, .traffic = passes<6>}},
    {"alpha_dropout feature_dropout feature_alpha_dropout bernoulli", {.axes = pointwise_axes}},
    {"add sub rsub neg to type_as clone contiguous detach alias lift_fresh copy fill zero masked_fill nan_to_num "
     "expand expand_as broadcast_to broadcast_tensors",
     {.axes = pointwise_axes, .linearity = kInAll}},
    {"mul multiply", {.axes = pointwise_axes, .linearity = kInEach}},
    {"div divide true_divide", {.axes = pointwise_axes, .linearity = Linearity::kInFirst}},
    {"where", moving(Movement::kSelect, pointwise_axes)},
    {"sum nansum", {.axes = reduction_axes<kSum>, .linearity = kInAll}},
    {"mean", {.axes = reduction_axes<kMean>, .linearity = kInAll}},
    {"count_nonzero histc bincount", {.axes = reduction_axes<kSum>}},
    {"norm linalg_norm linalg_vector_norm frobenius_norm", {.axes = norm_axes}},
    {"var std", {.axes = reduction_axes<kVariance>}},
    {"logsumexp", {.axes = reduction_axes<kLogSumExp>}},
    {"max amax any", {.axes = reduction_axes<kMax>}},
    {"min amin all", {.axes = reduction_axes<kMin>}},
    {"prod", {.axes = reduction_axes<kProduct>}},
    {"t transpose swapaxes swapdims numpy_T mT", {.axes = transpose_axes}},
    {"permute movedim moveaxis", {.axes = permute_axes}},
    {"squeeze unsqueeze unfold", {.axes = added_or_dropped_axes}},
    {"stack", moving(Movement::kNone, added_or_dropped_axes)},
    {"one_hot", {.axes = added_or_dropped_axes}},
    {"pad constant_pad_nd", {.axes = pad_axes}},
    {"view view_as reshape reshape_as flatten unflatten ravel", moving(Movement::kReshape, reshape_axes)},
    {"slice narrow chunk split split_with_sizes tensor_split", moving(Movement::kCut, named_axes)},
    {"cat", moving(Movement::kJoin, named_axes)},
    {"concat concatenate", moving(Movement::kJoin, named_axes)},
    {"repeat tile", moving(Movement::kTile)},
    {"repeat_interleave", moving(Movement::kRepeatEach, named_axes)},
    {"masked_select nonzero nonzero_numpy argwhere", moving(Movement::kSelect)},
    {"sort argsort", {.axes = named_axes, .movement = Movement::kSort}},
    {"index index_select", moving(Movement::kIndex)},
    {"index_put index_add index_fill masked_scatter", moving(Movement::kPut)},
    {"index_copy", moving(Movement::kPut)},
    {"gather take_along_dim", moving(Movement::kGather)},
    {"scatter scatter_add", moving(Movement::kScatter)},
    {"scatter_reduce", {.movement = Movement::kScatter}},
    {"_pack_padded_sequence _pad_packed_sequence", {.movement = Movement::kPack}},
    // Their `dim` names the one axis that they do not reduce.
    {"renorm _weight_norm _weight_norm_interface norm_except_dim", {}},
};

const absl::flat_hash_map<std::string, OperatorDefinition>& definitions_by_name() {
  static const auto& by_name = *[] {
    auto* definitions = new absl::flat_hash_map<std::string, OperatorDefinition>;
    for (const auto& [names, definition] : kOperators) {
      for (const std::string_view name : absl::StrSplit(names, ' '))
        ABSL_CHECK(definitions->emplace(name, definition).second) << name << " is defined twice";
    }
    for (const auto& [names, of] : kOperators) {
      const OperatorDefinition in_place{.axes = of.axes, .linearity = of.linearity, .movement = of.movement};
      for (const std::string_view name : absl::StrSplit(names, ' '))
        definitions->emplace(absl::StrCat(name, "_"), in_place);
    }
    return definitions;
  }();
  return by_name;
}

}  // namespace

const OperatorDefinition& find_definition(const OperatorInfo& op) {
  static constexpr OperatorDefinition kUnknown;
  static constexpr OperatorDefinition kPointwise{.axes = pointwise_axes};
  static constexpr OperatorDefinition kAlongNamedAxes{.axes = named_axes};
  // A packed sequence has other arguments than the rules expect, and so has a call with `out=`.
  static constexpr OperatorDefinition kPacked{.arithmetic = recurrent_arithmetic, .movement = Movement::kPack};
  const c10::FunctionSchema& schema = op.handle.schema();
  if (std::ranges::any_of(schema.arguments(), &c10::Argument::is_out)) return kUnknown;
  if (const auto found = definitions_by_name().find(op.builtin); found != definitions_by_name().end())
    return schema.overload_name() == "data" ? kPacked : found->second;
  if (op.handle.hasTag(at::Tag::pointwise)) return kPointwise;
  const bool names_axes = schema.argumentIndexWithName("dim") || schema.argumentIndexWithName("dims");
  return names_axes && !op.is_custom() ? kAlongNamedAxes : kUnknown;
}

}  // namespace pipewright
