#include "passes/linear.h"

#include <ATen/ATen.h>

namespace pipewright {
namespace {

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

}  // namespace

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

at::Tensor gather_rows(const at::Tensor& rows, const at::Tensor& live) {
  return live.defined() && rows.defined() ? rows.index_select(0, live) : rows;
}

at::Tensor scatter_rows(const at::Tensor& gathered, const at::Tensor& live, int64_t count) {
  if (!live.defined()) return gathered;
  at::DimVector sizes(gathered.sizes());
  sizes.front() = count;
  return at::zeros(sizes, gathered.options()).index_put_({live}, gathered);
}

}  // namespace pipewright
