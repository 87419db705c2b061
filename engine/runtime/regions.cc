#include "engine/runtime/regions.h"

#include <deque>
#include <numeric>
#include <ranges>

#include "ir/kernel.h"
#include "ir/operators.h"

namespace pipewright {
namespace {

// These are indexed by the places between nodes, from 0 before the first.
struct Profile {
  std::vector<int64_t> made;  // The nodes before the place make this many bytes.
  std::vector<int64_t> live;  // Of those, this many are read after it.
};

// The parts of an uneven split differ between ranks, so this takes the largest.
int64_t bytes_of(const Graph& graph, ValueId value) {
  const Split* split = graph.split_of(value);
  return (split != nullptr ? split->type_of(graph.type(value), {0, graph.share.count}) : graph.type(value)).bytes();
}

Profile profile_of(const Graph& graph) {
  Profile profile{std::vector<int64_t>(graph.nodes.size() + 1), std::vector<int64_t>(graph.nodes.size() + 1)};
  std::vector<int> last_read(graph.values.size(), kNoNode);
  for (int index = static_cast<int>(graph.nodes.size()) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    int last = index;
    for (const ValueId output : node.outputs) {
      if (output == kNoValue) continue;
      const int end = std::max(last_read[output], index);
      if (node.is_view) last = std::max(last, end);
      if (node.is_view) continue;
      profile.made[index + 1] += bytes_of(graph, output);
      profile.live[index + 1] += bytes_of(graph, output);
      profile.live[end + 1] -= bytes_of(graph, output);
    }
    for (const ValueId input : node.inputs) last_read[input] = std::max(last_read[input], last);
  }
  std::partial_sum(profile.made.begin(), profile.made.end(), profile.made.begin());
  std::partial_sum(profile.live.begin(), profile.live.end(), profile.live.begin());
  return profile;
}

struct Cutting {
  std::vector<int> interval_of;  // This is indexed by node.
  int64_t bytes = 0;
};

// Finds the cuts with the least live bytes among those whose intervals make at most `most` bytes, or have one node.
// It is a shortest path with a sliding minimum, and takes linear time.
Cutting cut_within(const Profile& profile, int64_t most) {
  const int places = static_cast<int>(profile.made.size());
  std::vector<int64_t> cost(places);
  std::vector<int> previous(places);
  std::deque<int> window{0};
  for (int place = 1; place < places; ++place) {
    while (window.front() < place - 1 && profile.made[place] - profile.made[window.front()] > most) window.pop_front();
    previous[place] = window.front();
    cost[place] = cost[window.front()] + profile.live[place];
    while (!window.empty() && cost[window.back()] > cost[place]) window.pop_back();
    window.push_back(place);
  }
  Cutting cutting{std::vector<int>(places - 1)};
  for (int end = places - 1; end > 0; end = previous[end]) {
    std::fill(cutting.interval_of.begin() + previous[end], cutting.interval_of.begin() + end, end);
    cutting.bytes = std::max(cutting.bytes, profile.made[end] - profile.made[previous[end]]);
  }
  cutting.bytes += cost.back();
  return cutting;
}

std::vector<int> find_intervals(const Graph& graph) {
  const Profile profile = profile_of(graph);
  Cutting best = cut_within(profile, profile.made.back());
  for (int64_t most = profile.made.back(); most * std::ssize(graph.nodes) > profile.made.back();) {
    most -= most / 5 + 1;
    if (Cutting next = cut_within(profile, most); next.bytes < best.bytes) best = std::move(next);
  }
  return std::move(best.interval_of);
}

bool is_cheap(const Node& node) {
  return node.kernel ? node.kernel->is_cheap : node.function || node.op->definition->arithmetic == nullptr;
}

// A custom operator may return memory that it goes on using, and other replicas would not join a second batch norm.
bool can_run_again(const Node& node) { return !node.spans_replicas && (node.op == nullptr || !node.op->is_custom()); }

}  // namespace

Regions::Regions(const Graph& graph, Keeps keeps, std::span<const ValueId> sent)
    : of_node(graph.nodes.size(), kNoRegion), is_dropped(graph.values.size()) {
  const bool cuts_all = keeps == Keeps::kProducts || keeps == Keeps::kRegionInputs;
  const std::vector<int> intervals = cuts_all ? find_intervals(graph) : of_node;
  std::pair run(kNoRegion, kNoRegion);  // These are the program's region and the interval, of which one is set.
  for (int index = 0, count = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    // The views that the recorder adds by itself are not marked.
    const int marked = node.region == kNoRegion && node.is_view ? run.first : node.region;
    const std::pair own(marked, marked == kNoRegion ? intervals[index] : kNoRegion);
    if (std::exchange(run, own) != own) ++count;
    if (own == std::pair(kNoRegion, kNoRegion)) continue;
    of_node[index] = count;
    const bool drops = can_run_again(node) && (marked != kNoRegion || keeps != Keeps::kProducts || is_cheap(node));
    for (const ValueId output : node.outputs) {
      if (output != kNoValue) is_dropped[output] = drops;
    }
  }

  for (const ValueId value : graph.results()) is_dropped[value] = false;
  for (const ValueId value : sent) is_dropped[value] = false;
  for (int index = static_cast<int>(graph.nodes.size()) - 1; index >= 0; --index) {
    const Node& node = graph.nodes[index];
    const auto is_kept = [&](ValueId output) { return output != kNoValue && !is_dropped[output]; };
    const bool keeps_inputs = node.is_view && std::ranges::any_of(node.outputs, is_kept);
    for (const ValueId input : node.inputs) {
      if (is_dropped[input] && (keeps_inputs || of_node[graph.values[input].index] != of_node[index]))
        is_dropped[input] = false;
    }
  }
}

bool Regions::runs_again(const Node& node) const {
  return std::ranges::any_of(node.outputs, [&](ValueId output) { return output != kNoValue && is_dropped[output]; });
}

}  // namespace pipewright
