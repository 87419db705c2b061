#include "ir/costs.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "ir/kernel.h"
#include "ir/operators.h"

namespace pipewright {
namespace {

double number(int64_t count) { return static_cast<double>(count); }

bool returns_tensor(const Node& node) { return node.op != nullptr && !node.is_check() && node.outputs[0] != kNoValue; }

Arithmetic arithmetic_of(const Graph& graph, const Node& node) {
  const auto rule = returns_tensor(node) ? node.op->definition->arithmetic : nullptr;
  return rule != nullptr ? rule({graph, node}) : Arithmetic();
}

// Returns the bytes that a plain copy would move in the same time.
double traffic(const Graph& graph, const Node& node, std::span<const ValueId> inputs, bool fused) {
  if (node.is_view || node.op == nullptr) return 0;
  double bytes = 0;
  for (const ValueId output : node.outputs) bytes += output == kNoValue ? 0 : number(graph.type(output).bytes());
  for (const ValueId input : inputs) bytes += number(graph.type(input).bytes());
  const auto rule = node.op->definition->traffic;
  return returns_tensor(node) && rule != nullptr ? rule({graph, node}, bytes, fused) : bytes;
}

bool has_backward(const Graph& graph, const Node& node) {
  return node.grad_mode && std::ranges::any_of(node.outputs, [&](ValueId output) {
           return output != kNoValue && graph.type(output).requires_grad;
         });
}

Tasks tasks_of(const Graph& graph, const Node& node, std::span<const ValueId> inputs, bool fused) {
  Task task{.bytes = traffic(graph, node, inputs, fused), .arithmetic = arithmetic_of(graph, node)};
  if (task.arithmetic.flops > 0) task.dtype = graph.type(node.result()).dtype;
  if (!has_backward(graph, node)) return {{task}};
  if (task.arithmetic.flops == 0) return {{task}, {task}};

  // The backward of a matrix product is one more product for each factor that needs a gradient.
  const auto trained_factors = [&](bool parameter) {
    return std::ranges::count_if(inputs, [&](ValueId input) {
      const Value& value = graph.values[input];
      return value.type.requires_grad && value.type.sizes.size() > 1 &&
             (value.source == Value::Source::kParameter) == parameter;
    });
  };
  const int64_t weights = std::min<int64_t>(trained_factors(true), 1);
  const int64_t others = std::min<int64_t>(trained_factors(false), 2 - weights);
  return {{task}, std::vector(others, task), std::vector(weights, task)};
}

void append(std::vector<Task>& to, std::span<const Task> more) { to.insert(to.end(), more.begin(), more.end()); }

}  // namespace

Tasks& Tasks::operator+=(const Tasks& other) {
  append(forward, other.forward);
  append(backward_input, other.backward_input);
  append(backward_weight, other.backward_weight);
  forward_exchanged_bytes += other.forward_exchanged_bytes;
  backward_exchanged_bytes += other.backward_exchanged_bytes;
  return *this;
}

void Tasks::join_backwards() { append(backward_input, std::exchange(backward_weight, {})); }

Tasks fused_tasks(const Graph& graph, const Node& node, std::span<const ValueId> inputs) {
  return tasks_of(graph, node, inputs, true);
}

Tasks row_tasks(const Graph& graph, std::span<const ValueId> inputs, std::span<const ValueId> outputs, size_t forward,
                size_t backward) {
  double bytes = 0;
  for (const std::span<const ValueId> values : {inputs, outputs}) {
    for (const ValueId value : values) bytes += number(graph.type(value).bytes());
  }
  const TensorType& result = graph.type(outputs.back());
  const auto task = [&](size_t instructions) {
    return Task{bytes, static_cast<double>(instructions) * number(result.numel())};
  };
  return {{task(forward)}, std::vector(result.requires_grad ? 1 : 0, task(backward))};
}

std::vector<Cost> counted_costs(const Graph& graph, std::span<const Node* const> nodes) {
  std::vector<Cost> costs;
  for (const Node* node : nodes) costs.push_back(counted_cost(graph, *node));
  return costs;
}

Cost counted_cost(const Graph& graph, const Node& node) {
  Cost cost{node.kernel ? node.kernel->tasks : tasks_of(graph, node, node.inputs, false)};
  if (!has_backward(graph, node)) return cost;
  for (int i = 0; i < std::ssize(node.outputs); ++i) cost.kept.outputs.push_back(i);
  if (!node.kernel && arithmetic_of(graph, node).flops == 0) return cost;
  for (int i = 0; i < std::ssize(node.inputs); ++i) cost.kept.inputs.push_back(i);
  if (node.kernel && !cost.tasks.backward_weight.empty())
    cost.weight_kept = {.inputs = cost.kept.inputs, .bytes = graph.type(node.result()).bytes()};
  return cost;
}

}  // namespace pipewright
