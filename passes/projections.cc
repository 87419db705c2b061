#include "passes/projections.h"

#include <ATen/ATen.h>

#include "ir/builder.h"
#include "ir/operators.h"
#include "kernels/matmul.h"
#include "passes/linear.h"
#include "passes/liveness.h"

namespace pipewright {
namespace {

// The kernel's inputs are x, and then each layer's weight and bias.
struct Projection {
  Linear linear;
  int last;  // This is the index of the layer's last node.
  size_t weight = 0;

  bool has_bias() const { return linear.inputs.size() > 2; }
};

// Calls `visit(begin, end)` for each run of layers that have the same live rows.
template <class Visit>
void for_each_run(const Tensors& live, Visit visit) {
  for (size_t begin = 0, end = 0; begin < live.size(); begin = end) {
    while (end < live.size() && live[end].is_same(live[begin])) ++end;
    visit(begin, end);
  }
}

Kernel::Result run_projections(const std::vector<Projection>& layers, const Kernel::Call& call) {
  const at::Tensor x = as_rows(call.inputs[0]);
  const at::DimVector x_sizes(call.inputs[0].sizes());
  const Tensors& live = call.live_rows;
  Tensors weights;
  Tensors outputs;
  for_each_run(live, [&](size_t begin, size_t end) {
    const at::Tensor rows = gather_rows(x, live[begin]);
    for (const Projection& layer : std::span(layers).subspan(begin, end - begin)) {
      const at::Tensor& w = weights.emplace_back(layer.linear.oriented(call.inputs[layer.weight]));
      const at::Tensor bias = layer.has_bias() ? bias_for(x, call.inputs[layer.weight + 1]) : at::Tensor();
      at::DimVector sizes = x_sizes;
      sizes.back() = w.size(1);
      outputs.push_back(scatter_rows(kernels::matmul(rows, w, bias), live[begin], x.size(0)).view(sizes));
    }
  });

  // Other layers may read x too, so it is gathered again for the weights' gradients, and not kept for each.
  const bool trains = std::ranges::any_of(layers, [&](const Projection& layer) { return call.wanted[layer.weight]; });
  const auto backward = [&layers, x_sizes, weights, live, count = x.size(0), needs_x = call.wanted[0],
                         x = trains ? x : at::Tensor()](const Tensors& given) {
    Kernel::Gradients gradients{at::Tensor()};
    at::Tensor dx;
    for_each_run(live, [&](size_t begin, size_t end) {
      at::Tensor part;
      for (size_t i = begin; i < end; ++i) {
        const at::Tensor dy = gather_rows(as_rows(given[i]), live[i]);
        if (needs_x && i == begin) part = at::empty({dy.size(0), x_sizes.back()}, dy.options());
        if (needs_x) kernels::add_matmul(part, i == begin, dy, weights[i].t());
        gradients.emplace_back([&linear = layers[i].linear, x, dy, live = live[i]](const at::Tensor& sum, bool empty) {
          kernels::add_matmul(linear.oriented(sum), empty, gather_rows(x, live).t(), dy);
        });
        if (layers[i].has_bias())
          gradients.emplace_back([dy](const at::Tensor& sum, bool empty) { kernels::add_rows(sum, empty, dy); });
      }
      if (!needs_x) return;
      part = scatter_rows(part, live[begin], count);
      dx = dx.defined() ? dx.add_(part) : part;
    });
    if (needs_x) gradients.front() = dx.view(x_sizes);
    return gradients;
  };
  return {outputs, backward};
}

class Grouper {
 public:
  Grouper(Graph& graph, bool joins) : graph_(graph), matcher_(graph, true), joins_(joins) {}

  void run() {
    std::vector<bool> is_taken(graph_.nodes.size());
    for (int index = static_cast<int>(graph_.nodes.size()) - 1; index >= 0; --index) {
      const Node& node = graph_.nodes[index];
      if (is_taken[index]) continue;
      const bool is_plain = node.op != nullptr && !node.autocast && !hides_write(graph_, node);
      if (const std::optional<Linear> linear = is_plain ? linear_at(matcher_, node) : std::nullopt) {
        is_taken[linear->node - graph_.nodes.data()] = true;
        if (!can_join(*linear, node)) close();
        group_.insert(group_.begin(), {*linear, index});
      } else if (node.op == nullptr || node.op->definition->arithmetic != nullptr) {
        close();
      }
    }
    close();
    GraphBuilder builder(graph_);
    for (auto& [index, node] : fused_) builder.replace(index, std::move(node));
    eliminate_dead_code(graph_);
  }

 private:
  // Autocast gives each layer a cast of its own.
  bool is_same_input(const Node& user, ValueId a, ValueId b) const {
    const Node* first = matcher_.before(user, a);
    const Node* second = matcher_.before(user, b);
    return a == b || (first != nullptr && second != nullptr && is_cast(graph_, *first) && is_cast(graph_, *second) &&
                      first->inputs[0] == second->inputs[0] && graph_.type(a).dtype == graph_.type(b).dtype);
  }

  // The later layers move to the place of this one, so no node may make their weights.
  bool can_join(const Linear& linear, const Node& node) const {
    if (!joins_ || group_.empty() || graph_.producer(linear.inputs[0]) == nullptr) return false;
    const Node& next = graph_.nodes[group_.front().last];
    const Value& mine = graph_.values[result_of(node)];
    const Value& theirs = graph_.values[result_of(next)];
    size_t inputs = linear.inputs.size();
    for (const Projection& layer : group_) inputs += layer.linear.inputs.size() - 1;
    return inputs <= InputSet().size() && node.grad_mode == next.grad_mode &&
           mine.has_gradient == theirs.has_gradient && mine.type.requires_grad == theirs.type.requires_grad &&
           is_same_input(node, linear.inputs[0], group_.front().linear.inputs[0]) &&
           std::ranges::none_of(std::span(group_.front().linear.inputs).subspan(1),
                                [&](ValueId input) { return graph_.producer(input) != nullptr; });
  }

  void close() {
    if (group_.empty()) return;
    const Node& first = graph_.nodes[group_.front().last];
    Node node{.inputs = {group_.front().linear.inputs[0]}, .grad_mode = first.grad_mode};
    Kernel kernel{.name = group_.size() > 1 ? "fused::projections" : "fused::linear", .replaces = first.name()};
    Digest signature = Digest().add(kernel.name);
    for (Projection& layer : group_) {
      const ValueIds& own = layer.linear.inputs;
      layer.weight = node.inputs.size();
      node.inputs.insert(node.inputs.end(), own.begin() + 1, own.end());
      node.outputs.push_back(result_of(graph_.nodes[layer.last]));
      kernel.tasks += fused_tasks(graph_, *layer.linear.node, own);
      signature.add(graph_.nodes[layer.last].signature);
    }
    for (const ValueId input : node.inputs) graph_.type(input).add_to(signature);
    kernel.live_rows_of = node.outputs;
    fused_.emplace_back(group_.front().last, std::move(node));
    kernel.run = std::bind_front(run_projections, std::exchange(group_, {}));
    fused_.back().second.kernel = std::make_shared<const Kernel>(std::move(kernel));
    fused_.back().second.signature = signature.value();
  }

  Graph& graph_;
  Matcher matcher_;
  bool joins_;
  std::vector<Projection> group_;
  std::vector<std::pair<int, Node>> fused_;
};

}  // namespace

void fuse_projections(Graph& graph, const PassOptions& options) { Grouper(graph, options.has(kProjections)).run(); }

}  // namespace pipewright
