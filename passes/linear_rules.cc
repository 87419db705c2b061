// These rules fuse operators that multiply by a weight matrix, or look rows up in one.
#include <ATen/ATen.h>

#include "kernels/cross_entropy.h"
#include "kernels/matmul.h"
#include "passes/matcher.h"

namespace pipewright {
namespace {

at::Tensor as_rows(const at::Tensor& tensor) { return tensor.reshape({-1, tensor.size(-1)}); }

// These two take the live rows out of a tensor, and put them back among zeros. Without a list, all rows are live.
at::Tensor gather_rows(const at::Tensor& rows, const at::Tensor& live) {
  return live.defined() && rows.defined() ? rows.index_select(0, live) : rows;
}

at::Tensor scatter_rows(const at::Tensor& gathered, const at::Tensor& live, int64_t count) {
  if (!live.defined()) return gathered;
  at::DimVector sizes(gathered.sizes());
  sizes.front() = count;
  return at::zeros(sizes, gathered.options()).index_put_({live}, gathered);
}

// A Linear computes x w + bias, with the matrix w or its transpose.
struct Linear {
  ValueIds inputs;  // The inputs are x, w, and perhaps the bias.
  bool transposed;
  const Node* node;

  at::Tensor oriented(const at::Tensor& matrix) const { return transposed ? matrix.t() : matrix; }
};

// A bias that is added in place may be wider than the product.
at::Tensor bias_for(const at::Tensor& x, const at::Tensor& bias) {
  return bias.defined() ? bias.to(x.scalar_type()) : bias;
}

bool swaps_axes(const Node* node) {
  if (node == nullptr || !node->writes.empty()) return false;
  if (applies(node, "transpose")) return (node->arguments[1].toInt() - node->arguments[2].toInt()) % 2 != 0;
  return applies(node, "t") || applies(node, "numpy_T") || applies(node, "mT");
}

std::optional<Linear> bare_linear(const Node& node) {
  const ValueIds& inputs = node.inputs;
  if (!node.writes.empty()) return std::nullopt;
  if (applies(&node, "linear")) return Linear{inputs, true, &node};
  if (applies(&node, "matmul") || applies(&node, "mm")) return Linear{inputs, false, &node};
  const auto is_one = [&](int argument) { return node.arguments[argument].toScalar().equal(1); };
  if (applies(&node, "addmm") && node.arguments.size() == 5 && is_one(3) && is_one(4)) {
    return Linear{{inputs[1], inputs[2], inputs[0]}, false, &node};
  }
  return std::nullopt;
}

// Matches a linear layer however it is spelt. nn::Linear, for one, records t, matmul and add_.
std::optional<Linear> linear_at(const Matcher& matcher, const Node& node) {
  const Node* first = matcher.is_sum(node) ? matcher.only_for(node, node.inputs[0]) : &node;
  std::optional<Linear> linear = first != nullptr ? bare_linear(*first) : std::nullopt;
  if (!linear) return std::nullopt;
  ValueIds& inputs = linear->inputs;
  if (first != &node) inputs.push_back(node.inputs[1]);

  const TensorType& result = matcher.type(result_of(*first));
  const auto fits = [&](const ValueId& input) {
    const bool is_added = first != &node && &input == &inputs.back();
    return matcher.all_are({&input, 1}, result.dtype) || (is_added && matcher.all_are({&input, 1}, at::kFloat));
  };
  const bool covered = at::isFloatingType(result.dtype) && matcher.type(result_of(node)).dtype == result.dtype &&
                       std::ranges::all_of(inputs, fits) && matcher.type(inputs[1]).sizes.size() == 2 &&
                       inputs.size() <= 3 &&
                       (inputs.size() == 2 || matcher.type(inputs[2]).sizes == at::DimVector{result.sizes.back()});
  if (!covered) return std::nullopt;
  if (const Node* flip = matcher.before(node, inputs[1]); swaps_axes(flip)) {
    inputs[1] = flip->inputs[0];
    linear->transposed = !linear->transposed;
  }
  return linear;
}

Kernel::Result run_linear(const Linear& linear, const Kernel::Call& call) {
  const at::Tensor x = as_rows(call.inputs[0]);
  const at::Tensor w = linear.oriented(call.inputs[1]);
  const at::DimVector x_sizes(call.inputs[0].sizes());
  at::DimVector sizes = x_sizes;
  sizes.back() = w.size(1);
  const at::Tensor& live = call.live_rows;
  // Several layers may read one x, so it is gathered again for the weight's gradient, and not kept for each.
  const auto backward = [&linear, x_sizes, w, live, rows = x.size(0), needs_x = call.wanted[0],
                         x = call.wanted[1] ? x : at::Tensor()](const Tensors& given) -> Kernel::Gradients {
    const at::Tensor dy = gather_rows(as_rows(given[0]), live);
    return {needs_x ? scatter_rows(kernels::matmul(dy, w.t()), live, rows).view(x_sizes) : at::Tensor(),
            [&linear, x, dy, live](const at::Tensor& sum, bool empty) {
              kernels::add_matmul(linear.oriented(sum), empty, gather_rows(x, live).t(), dy);
            },
            [dy](const at::Tensor& sum, bool empty) { kernels::add_rows(sum, empty, dy); }};
  };
  const at::Tensor y = kernels::matmul(gather_rows(x, live), w, bias_for(x, call.optional_input(2)));
  return {{scatter_rows(y, live, x.size(0)).view(sizes)}, backward};
}

// The labels are the last input.
Kernel::Result run_cross_entropy(const Linear& linear, int64_t reduction, int64_t ignored_label,
                                 const Kernel::Call& call) {
  const at::Tensor& labels = call.inputs.back();
  const at::Tensor& live = call.live_rows;
  const auto head = std::make_shared<kernels::LinearCrossEntropy>(
      gather_rows(as_rows(call.inputs[0]), live), linear.oriented(call.inputs[1]),
      bias_for(call.inputs[0], call.inputs.size() > 3 ? call.inputs[2] : at::Tensor()), gather_rows(labels, live),
      ignored_label);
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

}  // namespace

std::optional<Rewrite> match_linear(const Matcher& matcher, const Node& node) {
  const std::optional<Linear> linear = linear_at(matcher, node);
  if (!linear) return std::nullopt;
  return Rewrite{linear->inputs,
                 {std::bind_front(run_linear, *linear), computed_times(matcher.graph(), *linear->node, linear->inputs),
                  result_of(node)}};
}

// The arguments are (logits, labels, class weights, reduction, ignored label, smoothing).
// The rule skips fp16, where the gradient of the logits is stored before the loss scale is known, and would vanish.
std::optional<Rewrite> match_gpu_cross_entropy(const Matcher& matcher, const Node& node) {
  if (!applies(&node, "cross_entropy_loss") || node.inputs.size() != 2 || node.arguments[5].toDouble() != 0)
    return std::nullopt;
  const ValueId logits = node.inputs[0];
  const ValueId labels = node.inputs[1];
  if (matcher.type(logits).sizes.size() != 2 || !matcher.all_are({&logits, 1}, at::kFloat) ||
      !matcher.all_are({&labels, 1}, at::kLong)) {
    return std::nullopt;
  }
  const auto source_of = [&](ValueId value) { return matcher.only_for(node, matcher.before_widening(node, value)); };
  const Node* head = source_of(logits);
  while (merges_rows(matcher, head)) head = source_of(head->inputs[0]);
  const std::optional<Linear> linear = head != nullptr ? linear_at(matcher, *head) : std::nullopt;
  if (!linear || matcher.type(linear->inputs[0]).dtype == at::kHalf) return std::nullopt;

  Rewrite rewrite{linear->inputs,
                  {std::bind_front(run_cross_entropy, *linear, node.arguments[3].toInt(), node.arguments[4].toInt()),
                   computed_times(matcher.graph(), *linear->node, linear->inputs), logits}};
  rewrite.inputs.push_back(labels);
  rewrite.casts = true;
  Times& seconds = rewrite.kernel.seconds;
  seconds.forward +=
      std::exchange(seconds.backward_input, 0) + computed_times(matcher.graph(), node, node.inputs).forward;
  return rewrite;
}

std::optional<Rewrite> match_cross_entropy(const Matcher& matcher, const Node& node) {
  std::optional<Rewrite> rewrite = match_gpu_cross_entropy(matcher, node);
  return rewrite && matcher.type(rewrite->inputs[0]).dtype == at::kFloat ? rewrite : std::nullopt;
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
