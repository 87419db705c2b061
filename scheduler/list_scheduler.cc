#include "scheduler/list_scheduler.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <functional>
#include <limits>
#include <optional>
#include <queue>
#include <utility>

namespace pipewright {
namespace {

using enum Action::Kind;

constexpr double kNever = std::numeric_limits<double>::infinity();
constexpr double kRounding = 1e-6;

class Player {
 public:
  Player(const Workload& workload, const Policy& policy)
      : workload_(workload),
        policy_(policy),
        ranks_(workload.ranks()),
        started_(size_t{2} * workload.stages()),
        inputs_(workload.cells()) {}

  std::vector<TimedAction> run() {
    const size_t actions = workload_.cells() / 2 * (1 + static_cast<size_t>(policy_.backward));
    timeline_.reserve(actions);
    for (int rank = 0; rank < workload_.ranks(); ++rank) wake(rank, 0);
    while (!alarms_.empty()) {
      const auto [now, rank] = alarms_.top();
      alarms_.pop();
      if (ranks_[rank].alarm != now) continue;
      ranks_[rank].alarm = kNever;
      decide(rank, now);
    }
    ABSL_CHECK_EQ(timeline_.size(), actions) << "the quotas do not fit the policy";
    return std::move(timeline_);
  }

 private:
  struct Rank {
    double free_at = 0;
    double alarm = kNever;
    Direction last = Direction::kBackward;
    double held = 0;  // The rank holds this many live microbatches.
    std::vector<Action> weights;
    size_t next_weights = 0;
  };
  // The struct tracks how many of an action's producers have started, and when the last of their messages will be
  // there.
  struct Inputs {
    size_t known = 0;
    double ready = 0;
  };

  int& started(int stage, Direction direction) { return started_[Workload::lane(stage, direction)]; }

  void wake(int index, double time) {
    Rank& rank = ranks_[index];
    time = std::max(time, rank.free_at);
    if (time < rank.alarm) alarms_.emplace(rank.alarm = time, index);
  }

  // Returns when the stage's next action in this direction could start, as far as that is known.
  double ready(int stage, Direction direction) {
    const int forwards = started(stage, Direction::kForward);
    const int in_flight = forwards - started(stage, Direction::kBackward);
    const bool may_go_forward = forwards < workload_.microbatches() && in_flight < policy_.quotas[stage];
    const bool may_go_back =
        policy_.backward != Policy::Backward::kNone && in_flight > 0 && !(policy_.strict && may_go_forward);
    if (!(direction == Direction::kForward ? may_go_forward : may_go_back)) return kNever;
    const Inputs& inputs = inputs_[workload_.cell(stage, direction, started(stage, direction))];
    return inputs.known == workload_.producers(stage, direction).size() ? inputs.ready : kNever;
  }

  // Among the stages that are ready in one direction, `choose` picks the one with the oldest microbatch.
  struct Choice {
    std::optional<int> stage;
    double soonest = kNever;
  };
  Choice choose(int rank, Direction direction, double now) {
    Choice choice;
    for (const int stage : workload_.stages_of(rank)) {
      const double time = ready(stage, direction);
      choice.soonest = std::min(choice.soonest, time);
      if (time <= now && (!choice.stage || started(stage, direction) < started(*choice.stage, direction))) {
        choice.stage = stage;
      }
    }
    return choice;
  }

  void decide(int index, double now) {
    Rank& rank = ranks_[index];
    const bool split = policy_.backward == Policy::Backward::kSplit;
    const bool full = split && rank.held + 1 > policy_.room * std::ssize(workload_.stages_of(index)) + kRounding;
    const Choice forward = choose(index, Direction::kForward, now);
    const Choice backward = choose(index, Direction::kBackward, now);
    const bool forward_first = policy_.preference == Policy::Preference::kForward ||
                               (policy_.preference == Policy::Preference::kInTurn && rank.last == Direction::kBackward);

    if (backward.stage && !(forward.stage && forward_first)) {
      return start(split ? kBackwardInput : kBackward, *backward.stage, now);
    }
    if (forward.stage && !full) return start(kForward, *forward.stage, now);

    const double soonest = std::min(forward.soonest, backward.soonest);
    if (rank.next_weights < rank.weights.size()) {
      const Action weights = rank.weights[rank.next_weights];
      const bool needed = full && (forward.stage || forward.soonest <= backward.soonest);
      if (needed || soonest - now >= policy_.shortest_gap * workload_.seconds(weights)) {
        ++rank.next_weights;
        occupy(weights, now);
        return;
      }
    }
    ABSL_CHECK_GT(soonest, now) << "the quotas exceed the room";
    wake(index, soonest);
  }

  void start(Action::Kind kind, int stage, double now) {
    Rank& rank = ranks_[workload_.rank_of(stage)];
    rank.last = kind == kForward ? Direction::kForward : Direction::kBackward;
    const int microbatch = started(stage, rank.last)++;
    occupy({kind, stage, microbatch}, now);
    if (kind == kBackwardInput) rank.weights.push_back({kBackwardWeights, stage, microbatch});
    for (const Workload::Peer& consumer : workload_.consumers(stage, rank.last)) {
      Inputs& inputs = inputs_[workload_.cell(consumer.stage, rank.last, microbatch)];
      ++inputs.known;
      inputs.ready = std::max(inputs.ready, rank.free_at + consumer.seconds);
      wake(workload_.rank_of(consumer.stage), inputs.ready);
    }
  }

  void occupy(const Action& action, double now) {
    const int rank = workload_.rank_of(action.stage);
    ranks_[rank].free_at = now + workload_.seconds(action);
    const int whole_change = (action.kind == kForward) - (action.kind == kBackwardWeights);
    ranks_[rank].held += policy_.frees_late ? whole_change : workload_.change_in_live(action);
    timeline_.push_back({action, now, ranks_[rank].free_at});
    wake(rank, now);
  }

  using Alarm = std::pair<double, int>;

  const Workload& workload_;
  const Policy& policy_;
  std::vector<Rank> ranks_;
  std::vector<int> started_;    // The vector is indexed by Workload::lane.
  std::vector<Inputs> inputs_;  // The vector is indexed by Workload::cell.
  std::priority_queue<Alarm, std::vector<Alarm>, std::greater<>> alarms_;
  std::vector<TimedAction> timeline_;
};

}  // namespace

std::vector<TimedAction> play(const Workload& workload, const Policy& policy) { return Player(workload, policy).run(); }

}  // namespace pipewright
