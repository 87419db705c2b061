#include "tensors/backward_node.h"

#include <ATen/ops/empty.h>
#include <absl/cleanup/cleanup.h>
#include <absl/container/flat_hash_set.h>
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

struct Hook final : torch::autograd::FunctionPreHook {
  explicit Hook(std::function<void()> call) : call(std::move(call)) {}
  Gradients operator()(const Gradients& gradients) override { return call(), gradients; }

  std::function<void()> call;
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

void before_backward(std::span<const at::Tensor> outputs, uint64_t first, const std::function<void()>& hook) {
  std::vector<torch::autograd::Node*> open;
  for (const at::Tensor& output : outputs) {
    if (output.defined()) open.push_back(output.grad_fn().get());
  }
  const uint64_t end = at::sequence_number::peek();
  for (absl::flat_hash_set<const torch::autograd::Node*> seen; !open.empty();) {
    torch::autograd::Node* node = open.back();
    open.pop_back();
    if (node == nullptr || node->sequence_nr() < first || node->sequence_nr() >= end || !seen.insert(node).second)
      continue;
    node->add_pre_hook(std::make_unique<Hook>(hook));
    for (const torch::autograd::Edge& edge : node->next_edges()) open.push_back(edge.function.get());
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
