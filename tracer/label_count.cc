#include "tracer/label_count.h"

#include <ATen/ATen.h>
#include <ATen/core/Reduction.h>

namespace pipewright {

// The arguments are (input, target, class weights, reduction, ignore_index, ...).
double count_labels(const Graph& graph, const Node& node, absl::FunctionRef<at::Tensor(int input)> contents) {
  const TensorType& input = graph.type(node.inputs[0]);
  if (at::isFloatingType(graph.type(node.inputs[1]).dtype)) {
    const int64_t classes = std::max<int64_t>(input.sizes[input.sizes.size() == 1 ? 0 : 1], 1);
    return static_cast<double>(input.numel()) / static_cast<double>(classes);
  }
  const at::Tensor target = contents(1).to(at::kLong);
  const at::Tensor counts = target.ne(node.arguments[4].toInt());
  const std::optional<int> weights = node.input_for(2);
  if (!weights || !is_mean_over_labels(node)) return counts.sum().item<double>();
  return contents(*weights).index_select(0, target.masked_select(counts)).sum().item<double>();
}

bool is_mean_over_labels(const Node& node) {
  return node.op->counts_labels() && node.arguments[3].toInt() == at::Reduction::Mean;
}

}  // namespace pipewright
