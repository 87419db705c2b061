#include "partitioner/stages.h"

#include <absl/functional/function_ref.h>
#include <absl/log/absl_log.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <optional>
#include <string>
#include <utility>

#include "partitioner/costs.h"
#include "partitioner/cuts.h"
#include "partitioner/dataflow.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

// Where `keys` never fall along an edge, each anchor stays after its ancestors.
std::vector<int> sorted_anchors(const proto::Trace& trace, const std::vector<int>& keys) {
  std::vector<int> anchors = anchors_of(trace);
  std::ranges::stable_sort(anchors, {}, [&](int op) { return keys[op]; });
  return anchors;
}

// Orders of the anchors in which the pins never fall. The first is that of recording, as far as they allow.
std::vector<std::vector<int>> orders_to_try(const proto::Trace& trace, const Pins& pins) {
  const std::vector<int> earliest = pins.earliest(std::vector<int>(trace.operators_size()));
  const std::vector<int> latest = pins.latest();
  std::vector<int> as_recorded(trace.operators_size());
  for (int op = 0, highest = 0; op < trace.operators_size(); ++op) {
    highest = std::max(highest, earliest[op]);
    as_recorded[op] = std::min(highest, latest[op]);
  }

  std::vector<std::vector<int>> orders = {sorted_anchors(trace, as_recorded)};
  for (const std::vector<int>* keys : {&earliest, &latest}) {
    std::vector<int> order = sorted_anchors(trace, *keys);
    if (std::ranges::find(orders, order) == orders.end()) orders.push_back(std::move(order));
  }
  return orders;
}

// Throws if two anchors whose partitions are `fixed` have too few others between them to fill the partitions between.
void check_gaps(std::span<const int> anchors, int partitions, const Pins& pins,
                absl::FunctionRef<std::optional<int>(int op)> fixed) {
  const int size = static_cast<int>(anchors.size());
  int previous = -1;
  int previous_partition = -1;
  for (int i = 0; i <= size; ++i) {
    const std::optional<int> partition = i < size ? fixed(anchors[i]) : partitions;
    if (!partition) continue;
    if (*partition - previous_partition > i - previous) {
      throw Error(absl::StrFormat(
          "assign: partition %d of %d would be empty: too few parameters are used between %s and %s. Pin the modules "
          "so "
          "that every partition gets one, or lower `partitions`.",
          previous_partition + i - previous, partitions,
          previous < 0 ? "the start of the model" : pins.describe(anchors[previous], previous_partition),
          i == size ? "the end of the model" : pins.describe(anchors[i], *partition)));
    }
    previous = i;
    previous_partition = *partition;
  }
}

}  // namespace

std::vector<int> search_stages(const proto::Trace& trace, const proto::Config& resolved, const Pins& pins,
                               std::span<const int> in_flight) {
  const std::vector<std::vector<int>> orders = orders_to_try(trace, pins);
  std::vector<int> stages(trace.operators_size());
  std::optional<Cost> least;
  for (const std::vector<int>& anchors : orders) {
    std::vector<Group> groups = weigh_groups(trace, anchors, in_flight, resolved.memory_weight());
    for (size_t i = 0; i < anchors.size(); ++i) groups[i].pin = pins.of_operator(anchors[i]);
    const std::optional<Cuts> cuts = find_cuts(groups, in_flight);
    if (!cuts || (least && *least <= cuts->bottleneck)) continue;
    least = cuts->bottleneck;
    for (size_t i = 0; i < anchors.size(); ++i) stages[anchors[i]] = cuts->stages[i];
  }
  if (least) return stages;
  check_gaps(orders.front(), resolved.partitions(), pins, [&](int op) { return pins.of_operator(op); });
  ABSL_LOG(FATAL) << "found no cuts, although the pins leave room";
}

std::vector<int> follow_pins(const proto::Trace& trace, const proto::Config& resolved, const Pins& pins) {
  const std::vector<int> latest = pins.latest();
  std::vector<int> floors(trace.operators_size());
  for (const int op : anchors_of(trace)) {
    floors[op] = resolved.default_partition();
    for (const proto::Trace::Use& use : trace.operators(op).uses()) {
      if (const auto pin = pins.of_parameter(use.parameter())) floors[op] = std::min(*pin, latest[op]);
    }
  }
  std::vector<int> stages = pins.earliest(std::move(floors));
  check_gaps(sorted_anchors(trace, stages), resolved.partitions(), pins, [&](int op) { return stages[op]; });
  return stages;
}

}  // namespace pipewright
