#include "passes/synchronized_norms.h"

#include <ATen/ATen.h>

#include "ir/builder.h"
#include "ir/kernel.h"

namespace pipewright {
namespace {

// The arguments are (input, weight, bias, running mean, running variance, training, momentum, epsilon, cuDNN).
struct Norm {
  std::optional<int> weight, bias, mean, variance;  // These are positions among the inputs.
  double momentum;
  double epsilon;
};

// Returns the sums for each channel of the two tensors, and the number of elements in each sum, over all replicas.
std::array<at::Tensor, 3> sums_of(const at::Tensor& first, const at::Tensor& second, const SumOverReplicas& sum) {
  const at::Tensor count = at::full({first.size(1)}, first.size(0) * first.size(2), at::kDouble);
  const at::Tensor all = at::stack({first.sum(at::IntArrayRef{0, 2}, false, at::kDouble).cpu(),
                                    second.sum(at::IntArrayRef{0, 2}, false, at::kDouble).cpu(), count});
  if (sum) sum(all);
  const at::Tensor columns = all.to(first.device()).unsqueeze(2);
  return {columns[0], columns[1], columns[2]};
}

Kernel::Result run_norm(const Norm& norm, const Kernel::Call& call) {
  const at::Tensor& input = call.inputs[0];
  const at::ScalarType dtype = at::promote_types(input.scalar_type(), at::kFloat);
  const auto by_channel = [dtype](const at::Tensor& t) { return t.to(dtype).reshape({t.size(0), t.size(1), -1}); };
  const at::Tensor x = by_channel(input);
  const auto [sum, squares, count] = sums_of(x, x.to(at::kDouble).square(), call.sum_over_replicas);
  const at::Tensor mean = sum / count;
  const at::Tensor variance = (squares / count - mean.square()).clamp_min(0);
  const at::Tensor inverse_deviation = (variance + norm.epsilon).rsqrt().to(dtype);
  const at::Tensor normalized = (x - mean.to(dtype)) * inverse_deviation;
  const at::Tensor weight =
      norm.weight ? call.inputs[*norm.weight].to(dtype).unsqueeze(1) : at::ones_like(inverse_deviation);
  at::Tensor y = normalized * weight;
  if (norm.bias) y.add_(call.inputs[*norm.bias].unsqueeze(1));

  Tensors outputs{y.to(input.dtype()).view(input.sizes())};
  for (const auto& [running, now] : {std::pair(norm.mean, mean), {norm.variance, variance * count / (count - 1)}}) {
    if (running)
      outputs.push_back(call.inputs[*running].lerp(now.squeeze(1).to(call.inputs[*running].dtype()), norm.momentum));
  }
  const auto backward = [=, &norm, needs_x = call.wanted[0], sum = call.sum_over_replicas,
                         dtype_of_weights = call.inputs.back().dtype()](const Tensors& given) -> Kernel::Gradients {
    const at::Tensor dy = by_channel(given[0]);
    const at::Tensor product = dy * normalized;
    Kernel::Gradients gradients{at::Tensor()};
    if (needs_x) {
      const auto [of_dy, of_product, elements] = sums_of(dy, product, sum);
      const at::Tensor centred = dy - (of_dy / elements).to(dtype) - normalized * (of_product / elements).to(dtype);
      gradients[0] = (centred * (weight * inverse_deviation)).to(given[0].dtype()).view(given[0].sizes());
    }
    if (norm.weight) gradients.emplace_back(product.sum(at::IntArrayRef{0, 2}).to(dtype_of_weights));
    if (norm.bias) gradients.emplace_back(dy.sum(at::IntArrayRef{0, 2}).to(dtype_of_weights));
    return gradients;
  };
  return {outputs, backward};
}

}  // namespace

void synchronize_norms(Graph& graph) {
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    if (!node.spans_replicas) continue;
    const Norm norm{node.input_for(1),
                    node.input_for(2),
                    node.input_for(3),
                    node.input_for(4),
                    node.arguments[6].toDouble(),
                    node.arguments[7].toDouble()};
    Node kernel{.kernel = std::make_shared<const Kernel>(Kernel{.run = std::bind_front(run_norm, norm),
                                                                .tasks = fused_tasks(graph, node, node.inputs),
                                                                .name = "synchronized::batch_norm",
                                                                .replaces = node.name(),
                                                                .needs_contents = true}),
                .inputs = node.inputs,
                .outputs = node.outputs,
                .grad_mode = node.grad_mode,
                .spans_replicas = true,
                .signature = node.signature};
    GraphBuilder(graph).replace(index, std::move(kernel));
  }
}

}  // namespace pipewright
