#include "partitioner/cuts.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace pipewright {
namespace {

constexpr CutCost kInfinite = CutCost{1} << 62;

// This class tracks the least cost of a growing stage, over all the groups at which it may have begun.
//
// Whatever is added for one beginning is added for all later ones, so a beginning that is no cheaper than an earlier
// one never will be. The others form a falling staircase, kept as the height of each step. A union-find skips the rest.
class CheapestBeginning {
 public:
  // Forgets all beginnings. Groups are then offered one by one, from `first` on.
  void reset(int first) {
    first_ = first;
    least_ = kInfinite;
    steps_.assign(1, {0, 0});
  }

  CutCost least() const { return least_; }

  void offer(bool may_begin, CutCost cost) {
    const int next = static_cast<int>(steps_.size());
    if (may_begin && cost < least_) {
      steps_.back().height = std::exchange(least_, cost) - cost;
    } else {
      steps_.back().next = next;
    }
    steps_.push_back({0, next});
  }

  void add(CutCost cost) { least_ += cost; }

  // Adds `cost` only for beginnings after `group`, which wears down the steps from there on.
  void add_after(int group, CutCost cost) {
    const int end = static_cast<int>(steps_.size()) - 1;
    for (int i = find(std::max(group + 1 - first_, 0)); cost > 0 && i < end; i = find(i)) {
      const CutCost worn = std::min(cost, steps_[i].height);
      cost -= worn;
      least_ += worn;
      steps_[i].height -= worn;
      if (steps_[i].height == 0) steps_[i].next = i + 1;
    }
  }

 private:
  struct Step {
    CutCost height;
    int next;  // A step points to itself while it is on the staircase.
  };

  int find(int i) {
    while (steps_[i].next != i) i = steps_[i].next = steps_[steps_[i].next].next;
    return i;
  }

  int first_ = 0;
  CutCost least_ = kInfinite;
  std::vector<Step> steps_;  // There is a step for each group from `first_` on, and one for the next to be offered.
};

// A Boundary holds where a stage may begin, as the number of groups before it. One more boundary ends the last stage.
struct Boundary {
  std::vector<char> marked;  // A position is marked if the pins and the limit allow it.
  int first = -1;
  int last = -1;

  // Call with positions in rising order.
  void mark(int position) {
    marked[last = position] = true;
    if (first < 0) first = position;
  }
  void unmark() {
    std::ranges::fill(marked, false);
    first = last = -1;
  }
};

class Cutter {
 public:
  Cutter(std::span<const OperatorGroup> groups, std::span<const StagePlace> places)
      : groups_(groups),
        places_(places),
        size_(static_cast<int>(groups.size())),
        stages_(static_cast<int>(places.size())),
        boundaries_(stages_ + 1, {.marked = std::vector<char>(size_ + 1)}),
        work_before_(size_ + 1),
        kept_before_(size_ + 1) {
    boundaries_.front().mark(0);
    for (int i = 0; i < size_; ++i) {
      work_before_[i + 1] = work_before_[i] + groups[i].work;
      kept_before_[i + 1] = kept_before_[i] + groups[i].kept;
    }
  }

  // Returns a cost that no stage can exceed.
  CutCost ceiling() const {
    CutCost repeats = 0;
    CutCost widest = 0;
    for (const OperatorGroup& group : groups_) {
      for (const OperatorGroup::Repeat& repeat : group.repeats) repeats += repeat.cost;
      widest = std::max(widest, group.cut);
    }
    return work_before_.back() + kept_before_.back() * std::ranges::max(places_, {}, &StagePlace::in_flight).in_flight +
           repeats + 2 * widest;
  }

  // Marks where each boundary can be if no stage costs more than `limit`. Returns whether the last has a mark.
  bool fits(CutCost limit) {
    for (int stage = 0; stage < stages_; ++stage) {
      const Boundary& begins = boundaries_[stage];
      Boundary& ends = boundaries_[stage + 1];
      ends.unmark();
      const int lowest = first_that_leaves_room(stages_ - stage - 1, limit);
      cheapest_.reset(begins.first);
      for (int i = begins.first; i < size_ && (i <= begins.last || cheapest_.least() <= limit); ++i) {
        const OperatorGroup& group = groups_[i];
        if (!may_take(stage, i)) {
          cheapest_.reset(i + 1);
          continue;
        }
        cheapest_.offer(begins.marked[i], group.cut);
        cheapest_.add(group.work + group.kept * places_[stage].in_flight);
        for (const OperatorGroup::Repeat& repeat : group.repeats) cheapest_.add_after(repeat.previous, repeat.cost);
        if (i + 1 >= lowest && cheapest_.least() + cut(i + 1) <= limit) ends.mark(i + 1);
      }
      if (ends.last < 0) return false;
    }
    return true;
  }

  // Returns each group's stage, by walking back through the marks. Call only after fits(limit).
  std::vector<int> stages_of_groups(CutCost limit) const {
    std::vector<int> stages(size_);
    for (int stage = stages_ - 1, end = size_; stage > 0; --stage) {
      const int begin = most_even_beginning(stage, end, limit);
      std::fill(stages.begin() + begin, stages.begin() + end, stage);
      end = begin;
    }
    return stages;
  }

 private:
  bool may_take(int stage, int group) const {
    return groups_[group].pin.value_or(places_[stage].partition) == places_[stage].partition;
  }
  CutCost cut(int group) const { return group < size_ ? groups_[group].cut : 0; }

  // Returns the group before which the remaining work would not fit in `stages` stages, however it was cut.
  int first_that_leaves_room(int stages, CutCost limit) const {
    if (stages == 0) return size_;
    const auto too_early = [&](CutCost before) { return (work_before_.back() - before) / stages > limit; };
    return static_cast<int>(std::ranges::partition_point(work_before_, too_early) - work_before_.begin());
  }

  // Returns what the groups [begin, end) cost `stage`, leaving out cuts and repeats.
  CutCost load(int begin, int end, int stage) const {
    return work_before_[end] - work_before_[begin] +
           (kept_before_[end] - kept_before_[begin]) * places_[stage].in_flight;
  }

  // Returns an even share, for `stage`, of the load before `end`. Stages that are forced to take more are left out.
  CutCost even_share(int stage, int end) const {
    CutCost share = kInfinite;
    for (int from = 0; from <= stage; ++from) {
      share = std::min(share, load(boundaries_[from].first, end, (from + stage) / 2) / (stage - from + 1));
    }
    return share;
  }

  // Of the marked beginnings that keep the stage within the limit, picks one with a narrow cut and an even share.
  int most_even_beginning(int stage, int end, CutCost limit) const {
    const CutCost share = even_share(stage, end);
    std::pair<CutCost, int> best = {kInfinite, 0};
    CutCost repeats = 0;
    // refunds[g] is the cost of the repeats that are free once the stage takes group g.
    std::vector<CutCost> refunds(end);
    for (int i = end - 1; i >= boundaries_[stage].first && may_take(stage, i); --i) {
      repeats -= refunds[i];
      for (const OperatorGroup::Repeat& repeat : groups_[i].repeats) {
        repeats += repeat.cost;
        refunds[repeat.previous] += repeat.cost;
      }
      if (boundaries_[stage].marked[i] && cut(i) + load(i, end, stage) + repeats + cut(end) <= limit) {
        best = std::min(best, {std::abs(load(i, end, stage) - share) + cut(i), i});
      }
    }
    return best.second;
  }

  std::span<const OperatorGroup> groups_;
  std::span<const StagePlace> places_;
  int size_;
  int stages_;
  std::vector<Boundary> boundaries_;
  std::vector<CutCost> work_before_;
  std::vector<CutCost> kept_before_;
  CheapestBeginning cheapest_;
};

}  // namespace

std::optional<Cuts> find_cuts(std::span<const OperatorGroup> groups, std::span<const StagePlace> places) {
  Cutter cutter(groups, places);
  CutCost low = 0;
  CutCost high = cutter.ceiling();
  while (low < high) {
    const CutCost middle = low + (high - low) / 2;
    if (cutter.fits(middle)) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  if (!cutter.fits(high)) return std::nullopt;
  return Cuts{cutter.stages_of_groups(high), high};
}

}  // namespace pipewright
