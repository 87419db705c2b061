#include "partitioner/search.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <map>
#include <random>

namespace pipewright {
namespace {

// Neither time nor memory is ever quite free, so that each breaks the other's ties.
constexpr double kLeastWeight = 0.005;
// The first guess is evenly balanced, which forgives wrong costs. It gives way only to a clear gain.
constexpr double kClearGain = 0.003;
constexpr double kSteepestClimb = 0.25;
constexpr int kTriesPerVariable = 50;
constexpr int kRoundsInVain = 12;

class Walk {
 public:
  Walk(const Estimator& estimator, const Goal& goal, Found start)
      : estimator_(estimator), goal_(goal), best_(std::move(start)) {
    seen_[best_.candidate] = {height(best_.candidate, best_.estimate), true};
    spent_ = effort_to_generate(best_.estimate.workload, best_.estimate.options);
  }

  Found run(int64_t effort) {
    const int variables = best_.candidate.stages() * (goal_.cuts + goal_.recompute) + (goal_.highest_cap > 0);
    for (int round = 0, in_vain = 0; spent_ < effort && in_vain < kRoundsInVain; ++round, ++in_vain) {
      const double before = height(best_.candidate, best_.estimate);
      Candidate start = best_.candidate;
      for (int kicks = round % 2 * 2 * variables; kicks > 0; --kicks) {
        if (Candidate next = neighbour(start); estimator_.allows(next)) start = std::move(next);
      }
      descend(std::move(start), kTriesPerVariable * variables, effort);
      if (height(best_.candidate, best_.estimate) < before - kClearGain) in_vain = 0;
    }
    return std::move(best_);
  }

 private:
  struct Height {
    double value;
    bool exact;
  };

  int below(int bound) { return static_cast<int>(random_() % bound); }

  // Runs one round of annealing. The climbs that it allows grow smaller with every try.
  void descend(Candidate here, int tries, int64_t effort) {
    double level = visit(here, INFINITY);
    for (int left = tries; left > 0 && spent_ < effort; --left) {
      Candidate next = neighbour(here);
      spent_ += next.stages() + estimator_.chain().size() / 8;
      if (!estimator_.allows(next)) continue;
      const double ceiling = level + kSteepestClimb * std::pow(below(left) / static_cast<double>(tries), 4);
      if (const double own = visit(next, ceiling); own <= ceiling) {
        here = std::move(next);
        level = own;
      }
    }
  }

  // The memory limit is a steep slope and not a wall, so that the walk can cross candidates that are slightly too
  // large.
  double height(const Candidate& candidate, const Estimate& estimate) const {
    const double cost = goal_.cost(candidate, estimate);
    if (goal_.fits(estimate)) return cost;
    return cost + 0.02 + 2 * std::log(static_cast<double>(estimate.peak_bytes()) / goal_.memory_limit);
  }

  // Returns the candidate's height, or a lower bound on it if that bound is above `ceiling`.
  double visit(const Candidate& candidate, double ceiling) {
    const auto [entry, fresh] = seen_.try_emplace(candidate);
    Height& known = entry->second;
    if (!fresh && (known.exact || known.value > ceiling)) return known.value;

    Found found{candidate, estimator_.bound(candidate)};
    spent_ += 20 * candidate.stages() + std::ssize(estimator_.chain().edges) / 2;
    known = {height(candidate, found.estimate), false};
    if (known.value > ceiling) return known.value;

    Estimator::refine(found.estimate);
    spent_ += effort_to_generate(found.estimate.workload, found.estimate.options);
    known = {height(candidate, found.estimate), true};
    if (found.beats(best_, goal_)) best_ = std::move(found);
    return known.value;
  }

  Candidate neighbour(Candidate candidate) {
    for (bool more = true; more; more = below(2) == 0) {
      const int kind = below(6);
      if (kind < 2 && goal_.recompute) {
        const std::vector<Keeps>& choices = estimator_.chain().choices;
        Keeps& keeps = candidate.keeps[below(candidate.stages())];
        const int count = static_cast<int>(choices.size());
        keeps = choices[(std::ranges::find(choices, keeps) - choices.begin() + 1 + (count > 2 ? below(count - 1) : 0)) %
                        count];
      } else if (kind == 2 && goal_.highest_cap > 0) {
        candidate.active_microbatches = 1 + below(goal_.highest_cap);
      } else if (goal_.cuts && candidate.stages() > 1) {
        move_cuts(candidate.cuts);
      }
    }
    return candidate;
  }

  // Moves one cut, or a run of them, which passes work from the stage before the run to the one after.
  void move_cuts(std::vector<int>& cuts) {
    const int inner = static_cast<int>(cuts.size()) - 2;
    const int first = 1 + below(inner);
    const int count = below(3) == 0 ? 1 + below(inner - first + 1) : 1;
    const int reach = 1 << below(std::bit_width(2U * cuts.back() / (inner + 1)));
    const int distance = (1 + below(reach)) * (below(2) == 0 ? 1 : -1);
    for (int i = first; i < first + count; ++i) cuts[i] = std::clamp(cuts[i] + distance, 1, cuts.back() - 1);
    std::ranges::sort(cuts);
  }

  const Estimator& estimator_;
  const Goal& goal_;
  Found best_;
  std::map<Candidate, Height> seen_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  int64_t spent_ = 0;
};

// On each rank that is too full, the stage that keeps the most takes the next choice. Returns whether any did.
bool recompute_more(Found& found, const std::vector<Keeps>& choices, int64_t limit) {
  const Workload& workload = found.estimate.workload;
  std::vector<Keeps>& keeps = found.candidate.keeps;
  bool changed = false;
  for (int rank = 0; rank < workload.ranks(); ++rank) {
    const int stage = std::ranges::max(workload.stages_of(rank), {}, [&](int s) {
      return keeps[s] == choices.back() ? -1 : workload.stage(s).bytes.kept;
    });
    if (found.estimate.peak_bytes(rank) <= limit || keeps[stage] == choices.back()) continue;
    keeps[stage] = *std::ranges::upper_bound(choices, keeps[stage]);
    changed = true;
  }
  return changed;
}

}  // namespace

double Goal::cost(const Candidate& candidate, const Estimate& estimate) const {
  const double weight = std::clamp(memory_weight, kLeastWeight, 1 - kLeastWeight);
  return (1 - weight) * std::log(estimate.step_seconds()) + weight * std::log1p(estimate.peak_bytes()) +
         kLeastWeight * (candidate.stages() - std::ranges::count(candidate.keeps, Keeps::kAll)) / candidate.stages();
}

bool Found::beats(const Found& other, const Goal& goal, double margin) const {
  if (!goal.fits(estimate) || !goal.fits(other.estimate)) return estimate.peak_bytes() < other.estimate.peak_bytes();
  return goal.cost(candidate, estimate) + margin < goal.cost(other.candidate, other.estimate);
}

Found search(const Estimator& estimator, const Found& start, const Goal& goal, int64_t effort) {
  Found found = Walk(estimator, goal, start).run(effort);
  return found.beats(start, goal, goal.recompute ? 0 : kClearGain) ? found : start;
}

Found squeeze(const Estimator& estimator, const Found& start, const Goal& goal) {
  Found best = start;
  for (int cap = start.candidate.active_microbatches; cap >= 1; cap = cap * 2 / 3) {
    Found found = start;
    found.candidate.active_microbatches = cap;
    for (bool more = true; more;
         more = goal.recompute && recompute_more(found, estimator.chain().choices, goal.memory_limit)) {
      found.estimate = estimator.estimate(found.candidate);
      if (found.beats(best, goal)) best = found;
    }
    const bool slower = goal.fits(best.estimate) && best.candidate.active_microbatches != cap;
    if (goal.highest_cap == 0 || slower) break;
  }
  return best;
}

}  // namespace pipewright
