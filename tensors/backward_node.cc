#include "tensors/backward_node.h"

#include <ATen/ops/empty.h>
#include <absl/cleanup/cleanup.h>
#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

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

// The engine holds on to what it is given until the end, so the seeds come from a node.
void run_backward(torch::autograd::edge_list roots, Gradients seeds, const std::function<void()>& on_start) {
  if (roots.empty()) return;
  // The backward runs on this thread, and so on its device and stream, not on autograd's thread for the device.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const absl::Cleanup restore = [&, was = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(was);
  };
  state.set_multithreading_enabled(false);
  const at::Tensor nothing = at::empty({0}, at::kFloat);
  const AutogradNodePtr source = make_autograd_node<ClosureNode>(0, std::move(roots), [&](const Gradients&) {
    on_start();
    return std::move(seeds);
  });
  torch::autograd::Engine::get_default_engine().execute({{source, source->add_input_metadata(nothing)}}, {nothing},
                                                        /*keep_graph=*/false, /*create_graph=*/false,
                                                        /*accumulate_grad=*/true);
}

}  // namespace pipewright
