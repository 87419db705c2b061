#include "partitioner/chain.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "partitioner/dataflow.h"

namespace pipewright {
namespace {

// The figures are the operator's own, or one of its Recomputed messages.
template <class Figures>
Work work_of(const proto::Trace::Operator& op, const Figures& figures, bool training) {
  const int64_t forward = op.kept_bytes() + op.forward_scratch_bytes();
  if (!training) return {.forward = op.forward_seconds(), .bytes_without_gradients = forward};
  const int64_t backward = figures.kept_bytes() + figures.backward_scratch_bytes();
  return {op.forward_seconds(),
          op.backward_input_seconds() + (figures.runs_again() ? op.forward_seconds() : 0),
          op.backward_weight_seconds(),
          {.forward = figures.kept_bytes() + figures.forward_scratch_bytes(),
           .kept = figures.kept_bytes(),
           .backward = backward + op.weight_scratch_bytes(),
           .backward_input = std::max(backward, op.weight_kept_bytes()),
           .weight_kept = op.weight_kept_bytes(),
           .backward_weight = op.weight_kept_bytes() + op.weight_scratch_bytes()},
          forward};
}

std::vector<Keeps> choices_for(const proto::Trace& trace) {
  if (std::ranges::none_of(trace.operators(), &proto::Trace::Operator::has_keeping_products))
    return {Keeps::kAll, Keeps::kInputs};
  return {Keeps::kAll, Keeps::kProducts, Keeps::kRegionInputs, Keeps::kInputs};
}

// A parameter that is not used has room for a gradient, but never gets one.
Holding holding_of(const proto::Trace::Parameter& parameter, bool training, bool used) {
  const int64_t weights = parameter.bytes() + parameter.copy_bytes();
  const int64_t gradients = parameter.bytes() + parameter.wider_gradient_bytes();
  if (!training || !parameter.trainable()) return {weights};
  if (!used) return {weights, gradients};
  return {weights, gradients, parameter.optimizer_bytes(), parameter.update_seconds()};
}

std::vector<Chain::Edge> edges_of(const proto::Trace& trace, const std::vector<int>& piece_of, bool training) {
  std::vector<Chain::Edge> edges;
  std::vector<int> producers(trace.values_size());
  for (int op = 0; op < trace.operators_size(); ++op) {
    for (const int input : trace.operators(op).inputs()) {
      if (producers[input] == piece_of[op]) continue;
      const proto::Trace::Value& value = trace.values(input);
      edges.push_back({input, producers[input], piece_of[op], value.bytes(), training && value.has_gradient()});
    }
    for (const int output : trace.operators(op).outputs()) producers[output] = piece_of[op];
  }
  std::ranges::sort(edges, {}, [](const Chain::Edge& edge) { return std::pair(edge.value, edge.to); });
  return edges;
}

int nearest_of(const std::vector<int>& sorted, int index) {
  const auto above = std::ranges::lower_bound(sorted, index);
  const bool below = above != sorted.begin() && (above == sorted.end() || index - above[-1] <= *above - index);
  return below ? above[-1] : *above;
}

}  // namespace

// A backward runs the later operators first, and computes their weight gradients first too.
void Work::append(const Work& later) {
  forward += later.forward;
  backward_input += later.backward_input;
  backward_weight += later.backward_weight;
  const Footprint& next = later.bytes;
  bytes = {.forward = std::max(bytes.forward, bytes.kept + next.forward),
           .kept = bytes.kept + next.kept,
           .backward = std::max(bytes.backward, bytes.kept + next.backward),
           .backward_input = std::max(bytes.backward_input + next.weight_kept, bytes.kept + next.backward_input),
           .weight_kept = bytes.weight_kept + next.weight_kept,
           .backward_weight = std::max(bytes.backward_weight, bytes.weight_kept + next.backward_weight)};
  bytes_without_gradients = std::max(bytes_without_gradients, later.bytes_without_gradients);
}

Holding& Holding::operator+=(const Holding& other) {
  parameters += other.parameters;
  gradients += other.gradients;
  optimizer += other.optimizer;
  update_seconds += other.update_seconds;
  return *this;
}

Chain::Chain(const proto::Trace& trace, std::vector<int> order, const Pins& pins, int partitions, bool training)
    : choices(choices_for(trace)),
      anchors(std::move(order)),
      pieces(std::max<size_t>(anchors.size(), 1)),
      pinned_unused(partitions) {
  std::vector<int> piece_of(trace.operators_size());
  std::vector<std::vector<int>> users(trace.parameters_size());
  for (int piece = 0; piece < std::ssize(anchors); ++piece) {
    piece_of[anchors[piece]] = piece;
    pieces[piece].pin = pins.of_operator(anchors[piece]);
    for (const proto::Trace::Use& use : trace.operators(anchors[piece]).uses()) {
      std::vector<int>& own = users[use.parameter()];
      if (own.empty() || own.back() != piece) own.push_back(piece);
    }
  }
  piece_of = max_over_ancestors(trace, std::move(piece_of));
  for (int op = 0; op < trace.operators_size(); ++op) {
    const proto::Trace::Operator& traced = trace.operators(op);
    Piece& piece = pieces[piece_of[op]];
    piece.work.append(work_of(traced, traced, training));
    piece.keeping_products.append(work_of(traced, traced.keeping_products(), training));
    piece.keeping_region_inputs.append(work_of(traced, traced.keeping_region_inputs(), training));
  }
  edges = edges_of(trace, piece_of, training);

  std::vector<int> used;
  for (int parameter = 0; parameter < trace.parameters_size(); ++parameter) {
    if (!users[parameter].empty()) used.push_back(parameter);
  }
  for (int parameter = 0; parameter < trace.parameters_size(); ++parameter) {
    const Holding holding = holding_of(trace.parameters(parameter), training, !users[parameter].empty());
    std::optional<int>& home = homes.emplace_back();
    if (const std::optional<int> pin = pins.of_parameter(parameter); pin && users[parameter].empty()) {
      pinned_unused[*pin] += holding;
      continue;
    }
    home = used.empty() ? 0 : users[nearest_of(used, parameter)].front();
    if (users[parameter].size() > 1) {
      shared.push_back({holding, users[parameter]});
    } else {
      pieces[*home].holding += holding;
    }
  }
}

}  // namespace pipewright
