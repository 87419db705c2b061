#include "scheduler/generators.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>
#include <utility>
#include <vector>

#include "scheduler/list_scheduler.h"
#include "scheduler/messages.h"

namespace pipewright {
namespace {

using Preference = Policy::Preference;

// A stage should hold as many microbatches as enter it while one is away on later stages. So its quota is 1 + slope *
// its depth, with the steepest slope that the cap allows.
enum class Depth : uint8_t { kStages, kSeconds };
enum class Slope : uint8_t { kCommon, kByRank };

struct Recipe {
  Depth depth;
  Slope slope;
  Preference preference;
  double shortest_gap = 0;
  bool strict = false;
  bool frees_late = false;
};

// No one policy wins everywhere. Each of these won most often where those before it lost, on random workloads.
constexpr Recipe kSplitRecipes[] = {
    {Depth::kStages, Slope::kByRank, Preference::kInTurn, 0.25},
    {Depth::kSeconds, Slope::kCommon, Preference::kForward, 0.5},
    {Depth::kStages, Slope::kCommon, Preference::kBackward, 0.5},
    {Depth::kStages, Slope::kCommon, Preference::kInTurn, 0},
    {Depth::kStages, Slope::kByRank, Preference::kInTurn, 0.75},
    {Depth::kStages, Slope::kCommon, Preference::kForward, 0.25},
    {Depth::kStages, Slope::kCommon, Preference::kBackward, 1},
    {Depth::kStages, Slope::kCommon, Preference::kBackward, 0.5, true},
    {Depth::kStages, Slope::kCommon, Preference::kInTurn, 0.75, false, true},
};
constexpr Recipe kWholeRecipes[] = {
    {Depth::kStages, Slope::kByRank, Preference::kInTurn},
    {Depth::kSeconds, Slope::kByRank, Preference::kForward},
    {Depth::kSeconds, Slope::kCommon, Preference::kBackward, 0, true},
    {Depth::kStages, Slope::kCommon, Preference::kForward},
    {Depth::kSeconds, Slope::kByRank, Preference::kInTurn},
};
constexpr size_t kCellsForAllTries = 200'000;

// Returns, for each stage, the longest way from it to the end of the model and back, as a share of the longest of all.
std::vector<double> depths(const Workload& workload, Depth measure) {
  std::vector<double> depths(workload.stages());
  for (int stage = workload.stages() - 1; stage >= 0; --stage) {
    for (const Workload::Peer& next : workload.consumers(stage, Direction::kForward)) {
      const Workload::Stage& costs = workload.stage(next.stage);
      const double step = measure == Depth::kStages ? 1 : costs.forward + costs.backward_input + 2 * next.seconds;
      depths[stage] = std::max(depths[stage], depths[next.stage] + step);
    }
  }
  const double deepest = std::ranges::max(depths);
  for (double& depth : depths) depth = deepest > 0 ? depth / deepest : 0;
  return depths;
}

std::vector<int> quotas(const Workload& workload, const Recipe& recipe, int cap) {
  const std::vector<double> depth = depths(workload, recipe.depth);
  const double most = std::max(workload.microbatches(), 1);
  const auto quota = [&](int stage, double slope) {
    return static_cast<int>(std::min(most, 1 + std::floor(slope * depth[stage] + 0.5)));
  };
  std::vector<double> slopes(workload.ranks());
  for (int rank = 0; rank < workload.ranks(); ++rank) {
    double step = most * workload.stages();
    while (step > 0.05) {
      int64_t spare = cap * std::ssize(workload.stages_of(rank));
      for (const int stage : workload.stages_of(rank)) spare -= quota(stage, slopes[rank] + step);
      if (spare >= 0) slopes[rank] += step;
      step /= 2;
    }
  }
  if (recipe.slope == Slope::kCommon) slopes.assign(slopes.size(), std::ranges::min(slopes));
  std::vector<int> result(workload.stages());
  for (int stage = 0; stage < workload.stages(); ++stage) result[stage] = quota(stage, slopes[workload.rank_of(stage)]);
  return result;
}

// Returns no recipes for an order that leaves nothing to choose.
std::span<const Recipe> recipes(const Workload& workload, Order order) {
  std::span<const Recipe> all;
  if (order == Order::kZeroBubble) all = kSplitRecipes;
  if (order == Order::kInterleaved && workload.stages() > workload.ranks()) all = kWholeRecipes;
  return all.first(std::min(all.size(), 2 + kCellsForAllTries / (workload.cells() + 1)));
}

Policy fixed_policy(const Workload& workload, ScheduleOptions options) {
  Policy policy{.quotas = std::vector(workload.stages(), std::max(workload.microbatches(), 1)), .strict = true};
  if (options.order == Order::kForwardsOnly) policy.backward = Policy::Backward::kNone;
  for (int stage = 0; options.order == Order::kInterleaved && stage < workload.stages(); ++stage) {
    policy.quotas[stage] = std::min(workload.stages() - stage, options.active_microbatches);
  }
  return policy;
}

// The step's length decides. The longest span of one rank, which a following step could overlap, breaks near ties.
double score(const Workload& workload, std::span<const TimedAction> timeline) {
  std::vector<double> first_start(workload.ranks(), -1);
  double length = 0;
  double span = 0;
  for (const auto& [action, start, finish] : timeline) {
    double& first = first_start[workload.rank_of(action.stage)];
    if (first < 0) first = start;
    length = std::max(length, finish);
    span = std::max(span, finish - first);
  }
  return length + 0.05 * span;
}

}  // namespace

int rank_of_stage(Order order, int stage, int ranks) {
  const bool returning = order == Order::kZeroBubble && stage / ranks % 2 == 1;
  return returning ? ranks - 1 - stage % ranks : stage % ranks;
}

Schedule generate(const Workload& workload, ScheduleOptions options) {
  const std::span<const Recipe> tries = recipes(workload, options.order);
  if (tries.empty()) return add_messages(workload, play(workload, fixed_policy(workload, options)));

  const auto backward = options.order == Order::kZeroBubble ? Policy::Backward::kSplit : Policy::Backward::kWhole;
  std::vector<TimedAction> best;
  double least = INFINITY;
  for (const Recipe& recipe : tries) {
    std::vector<TimedAction> timeline =
        play(workload, {quotas(workload, recipe, options.active_microbatches), backward, recipe.strict,
                        recipe.preference, options.active_microbatches, recipe.shortest_gap, recipe.frees_late});
    if (const double own = score(workload, timeline); own < least) {
      least = own;
      best = std::move(timeline);
    }
  }
  return add_messages(workload, std::move(best));
}

int64_t effort_to_generate(const Workload& workload, ScheduleOptions options) {
  const size_t one_try = workload.cells() + workload.transfers().size() * workload.microbatches() / 2 + 20;
  // An action costs more among many ranks, since the queue of their alarms is deeper.
  const size_t depth = std::max<size_t>(std::bit_width(static_cast<size_t>(workload.ranks())), 4) - 3;
  return static_cast<int64_t>(one_try * depth * (2 + recipes(workload, options.order).size()));
}

}  // namespace pipewright
