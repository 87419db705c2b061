#include "partitioner/first_cuts.h"

#include <absl/functional/function_ref.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <optional>
#include <string>
#include <utility>

#include "partitioner/dataflow.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

// Sorts the anchors by `keys`. If the keys never fall along an edge, each anchor stays after its ancestors.
std::vector<int> sorted_anchors(const proto::Trace& trace, const std::vector<int>& keys) {
  std::vector<int> anchors = anchors_of(trace);
  std::ranges::stable_sort(anchors, {}, [&](int op) { return keys[op]; });
  return anchors;
}

// Returns an error message if two anchors whose partitions are `fixed` have too few anchors between them to fill the
// partitions in between. Otherwise it returns an empty string.
std::string find_gap(std::span<const int> anchors, int partitions, const Pins& pins,
                     absl::FunctionRef<std::optional<int>(int op)> fixed) {
  const int size = static_cast<int>(anchors.size());
  int previous = -1;
  int previous_partition = -1;
  for (int i = 0; i <= size && partitions > 1; ++i) {
    const std::optional<int> partition = i < size ? fixed(anchors[i]) : partitions;
    if (!partition) continue;
    if (*partition - previous_partition > i - previous) {
      return absl::StrFormat(
          "assign: partition %d of %d would be empty: too few parameters are used between %s and %s. Pin the modules "
          "so that every partition gets one, or lower `partitions`.",
          previous_partition + i - previous, partitions,
          previous < 0 ? "the start of the model" : pins.describe(anchors[previous], previous_partition),
          i == size ? "the end of the model" : pins.describe(anchors[i], *partition));
    }
    previous = i;
    previous_partition = *partition;
  }
  return "";
}

// Returns, for each piece, the bytes (out and back) of the values that an earlier piece produces and this or a later
// one reads.
std::vector<int64_t> crossing_bytes(const Chain& chain) {
  std::vector<int64_t> bytes(chain.size() + 1);
  for (const Chain::Edge* previous = nullptr; const Chain::Edge& edge : chain.edges) {
    const int64_t size = edge.bytes * (edge.has_gradient ? 2 : 1);
    bytes[(previous != nullptr && previous->value == edge.value ? previous->to : edge.from) + 1] += size;
    bytes[edge.to + 1] -= size;
    previous = &edge;
  }
  std::partial_sum(bytes.begin(), bytes.end(), bytes.begin());
  return bytes;
}

std::vector<OperatorGroup> weigh(const Chain& chain, std::span<const StagePlace> stages, double memory_weight) {
  constexpr double kBytesPerSecond = 3e9;
  // kWhole is the CutCost of the whole model. No cut costs more than kWidestCut, however little the model computes.
  constexpr double kWhole = 0x1p32;
  constexpr double kWidestCut = 0x1p56;

  double in_flight = 0;
  for (const StagePlace& stage : stages) in_flight += static_cast<double>(stage.in_flight) / stages.size();
  double seconds = 1e-9;
  double bytes = 1;
  for (const Chain::Piece& piece : chain.pieces) {
    seconds += piece.work.seconds();
    bytes += piece.holding.bytes() + piece.work.bytes.kept * in_flight;
  }
  for (const Chain::SharedParameter& parameter : chain.shared) bytes += parameter.holding.bytes();
  const double second = kWhole * (1 - memory_weight) / seconds;
  const double byte = kWhole * memory_weight / bytes;

  const std::vector<int64_t> crossing = crossing_bytes(chain);
  std::vector<OperatorGroup> groups;
  for (const Chain::Piece& piece : chain.pieces) {
    // No group is quite free, so that a model without costs is still cut evenly.
    groups.push_back({.work = 1 + std::llround(second * piece.work.seconds() + byte * piece.holding.bytes()),
                      .kept = std::llround(byte * piece.work.bytes.kept),
                      .cut = std::llround(std::min(second * crossing[groups.size()] / kBytesPerSecond, kWidestCut)),
                      .pin = piece.pin});
  }
  for (const auto& [holding, pieces] : chain.shared) {
    const CutCost cost = std::llround(byte * holding.bytes());
    groups[pieces.front()].work += cost;
    for (size_t i = 1; i < pieces.size() && cost > 0; ++i) groups[pieces[i]].repeats.push_back({pieces[i - 1], cost});
  }
  return groups;
}

// Converts a list of each piece's stage into cuts.
std::vector<int> to_cuts(const std::vector<int>& stages, int count) {
  std::vector<int> cuts(count + 1, std::max<int>(stages.size(), 1));
  for (int stage = 0; stage < count; ++stage) cuts[stage] = std::ranges::lower_bound(stages, stage) - stages.begin();
  return cuts;
}

}  // namespace

std::vector<std::vector<int>> orders_to_try(const proto::Trace& trace, const Pins& pins, int partitions) {
  const std::vector<int> earliest = pins.earliest(std::vector<int>(trace.operators_size()));
  const std::vector<int> latest = pins.latest();
  std::vector<int> as_recorded(trace.operators_size());
  for (int op = 0, highest = 0; op < trace.operators_size(); ++op) {
    highest = std::max(highest, earliest[op]);
    as_recorded[op] = std::min(highest, latest[op]);
  }

  std::vector<std::vector<int>> orders;
  std::string first_gap;
  for (const std::vector<int>* keys : {&std::as_const(as_recorded), &earliest, &latest}) {
    std::vector<int> order = sorted_anchors(trace, *keys);
    const std::string gap = find_gap(order, partitions, pins, [&](int op) { return pins.of_operator(op); });
    if (first_gap.empty()) first_gap = gap;
    if (gap.empty() && std::ranges::find(orders, order) == orders.end()) orders.push_back(std::move(order));
  }
  if (orders.empty()) throw Error(first_gap);
  return orders;
}

std::optional<std::vector<int>> balance(const Chain& chain, std::span<const StagePlace> stages, double memory_weight) {
  const std::optional<Cuts> cuts = find_cuts(weigh(chain, stages, memory_weight), stages);
  if (!cuts) return std::nullopt;
  return to_cuts(cuts->stages, static_cast<int>(stages.size()));
}

ManualCuts follow_pins(const proto::Trace& trace, const proto::Config& resolved, const Pins& pins) {
  const std::vector<int> latest = pins.latest();
  std::vector<int> floors(trace.operators_size());
  for (const int op : anchors_of(trace)) {
    floors[op] = resolved.default_partition();
    for (const proto::Trace::Use& use : trace.operators(op).uses()) {
      if (const auto pin = pins.of_parameter(use.parameter())) floors[op] = std::min(*pin, latest[op]);
    }
  }
  const std::vector<int> stage_of = pins.earliest(std::move(floors));
  std::vector<int> order = sorted_anchors(trace, stage_of);
  const std::string gap = find_gap(order, resolved.partitions(), pins, [&](int op) { return stage_of[op]; });
  if (!gap.empty()) throw Error(gap);
  std::vector<int> stages = order;
  for (int& entry : stages) entry = stage_of[entry];
  return {std::move(order), to_cuts(stages, resolved.partitions())};
}

}  // namespace pipewright
