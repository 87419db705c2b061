#include "tracer/backward_node.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/variable.h>

#include <limits>

namespace pipewright {
namespace {

class ClosureNode final : public torch::autograd::Node {
 public:
  ClosureNode(uint64_t priority, torch::autograd::edge_list edges, std::function<Gradients(Gradients)> backward)
      : Node(priority, std::move(edges)), backward_(std::move(backward)) {}

  // What the closure holds is freed as soon as it has run.
  Gradients apply(Gradients&& gradients) override { return std::exchange(backward_, nullptr)(std::move(gradients)); }

 private:
  std::function<Gradients(Gradients)> backward_;
};

}  // namespace

void attach_backward(std::span<const at::Tensor> outputs, std::span<const at::Tensor> inputs,
                     std::function<Gradients(Gradients)> backward) {
  torch::autograd::edge_list edges;
  edges.reserve(inputs.size());
  for (const at::Tensor& input : inputs) {
    edges.push_back(input.defined() ? torch::autograd::impl::gradient_edge(input) : torch::autograd::Edge());
  }
  const uint64_t priority =
      inputs.empty() ? std::numeric_limits<uint64_t>::max() : at::sequence_number::get_and_increment();
  const AutogradNodePtr node = make_autograd_node<ClosureNode>(priority, std::move(edges), std::move(backward));
  for (const at::Tensor& output : outputs) {
    torch::autograd::impl::set_gradient_edge(output, {node, node->add_input_metadata(output)});
  }
}

}  // namespace pipewright
