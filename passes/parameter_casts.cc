#include "passes/parameter_casts.h"

#include <ranges>

#include "ir/builder.h"
#include "passes/liveness.h"

namespace pipewright {
namespace {

// The users of a value want it in one 16-bit dtype, or as it is. Before the first user there is no wish.
using Wish = std::optional<at::ScalarType>;
constexpr at::ScalarType kAsItIs = at::ScalarType::Undefined;

void add(Wish& wish, at::ScalarType dtype) { wish = wish.value_or(dtype) == dtype ? dtype : kAsItIs; }

// Returns whether the node narrows its input to 16 bits, and changes nothing else about it.
bool narrows(const Graph& graph, const Node& node) {
  if (!is_cast(graph, node)) return false;
  const TensorType& from = graph.type(node.inputs[0]);
  const TensorType& to = graph.type(node.result());
  return is_16_bit(to.dtype) && !is_16_bit(from.dtype) && from.strides == to.strides;
}

bool is_plain_view(const Graph& graph, const Node& node) {
  const auto keeps_dtype = [&](ValueId output) {
    return output == kNoValue || graph.type(output).dtype == graph.type(node.inputs[0]).dtype;
  };
  return node.op != nullptr && node.is_view && node.inputs.size() == 1 &&
         std::ranges::all_of(node.outputs, keeps_dtype);
}

std::vector<Wish> wishes_of(const Graph& graph) {
  std::vector<Wish> wishes(graph.values.size());
  // Results, recorded backwards and writes depend on their values' numbers or memories, so those values must stay.
  std::vector<bool> is_named(graph.values.size());
  for (const ValueId result : graph.results()) {
    wishes[result] = kAsItIs;
    is_named[result] = true;
  }
  for (const Node& node : std::views::reverse(graph.nodes)) {
    Wish wish;
    if (narrows(graph, node) && !is_named[node.result()]) wish = graph.type(node.result()).dtype;
    for (size_t i = 0; is_plain_view(graph, node) && i < node.outputs.size(); ++i) {
      if (node.outputs[i] != kNoValue && wishes[node.outputs[i]]) add(wish, *wishes[node.outputs[i]]);
    }
    for (const ValueId input : node.inputs) {
      add(wishes[input], wish.value_or(kAsItIs));
      if (node.function || !node.writes.empty() || node.is("as_strided")) is_named[input] = true;
      // A cast without gradients cuts them off, which only matters to a user that has them.
      const bool is_cut_off = node.grad_mode && graph.producer(input) != nullptr && !graph.producer(input)->grad_mode;
      if (is_cut_off) is_named[input] = true;
    }
  }
  return wishes;
}

}  // namespace

void fold_parameter_casts(Graph& graph) {
  const std::vector<Wish> wishes = wishes_of(graph);
  // For each value that has a new dtype, and for each cast of one, this has the value to use.
  std::vector<ValueId> folded(graph.values.size(), kNoValue);
  const auto retype = [&](ValueId value, at::ScalarType dtype) {
    graph.values[value].type.dtype = dtype;
    folded[value] = value;
  };
  for (ValueId value = 0; value < std::ssize(graph.values); ++value) {
    const at::ScalarType dtype = wishes[value].value_or(kAsItIs);
    if (graph.values[value].source == Value::Source::kParameter && dtype != kAsItIs) retype(value, dtype);
  }

  GraphBuilder builder(graph);
  for (Node& node : builder.take_nodes()) {
    const ValueId source = node.inputs.empty() ? kNoValue : node.inputs[0];
    if (source != kNoValue && folded[source] == source) {
      if (!node.is_view) folded[node.result()] = source;
      for (const ValueId output : node.outputs) {
        if (node.is_view && output != kNoValue) retype(output, graph.type(source).dtype);
      }
    }
    for (ValueId& input : node.inputs) input = folded[input] != kNoValue ? folded[input] : input;
    builder.append(std::move(node));
  }
  eliminate_dead_code(graph);
}

}  // namespace pipewright
