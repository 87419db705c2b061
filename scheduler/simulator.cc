#include "scheduler/simulator.h"

#include <absl/strings/str_cat.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <utility>

namespace pipewright {
namespace {

using enum Action::Kind;

const Workload::Peer* find_peer(std::span<const Workload::Peer> peers, int stage) {
  const auto found = std::ranges::find(peers, stage, &Workload::Peer::stage);
  return found == peers.end() ? nullptr : &*found;
}

// Returns the bytes that a microbatch holds on its stage before, during and after a computation.
std::array<int64_t, 3> levels(const Footprint& bytes, Action::Kind kind, bool training) {
  if (kind == kForward) return {0, bytes.forward, training ? bytes.kept : 0};
  if (kind == kBackwardInput) return {bytes.kept, bytes.backward_input, bytes.weight_kept};
  if (kind == kBackwardWeights) return {bytes.weight_kept, bytes.backward_weight, 0};
  return {bytes.kept, bytes.backward, 0};
}

class Simulator {
 public:
  Simulator(const Workload& workload, const Schedule& schedule)
      : workload_(workload),
        schedule_(schedule),
        training_(std::ranges::any_of(schedule.ranks, has_backward)),
        ranks_(workload.ranks()),
        cells_(workload.cells()) {
    result_.ranks.resize(workload.ranks());
  }

  Simulation run() {
    std::vector<int> movable(workload_.ranks());
    std::iota(movable.rbegin(), movable.rend(), 0);
    while (!movable.empty() && result_.fault.empty()) {
      const int rank = movable.back();
      movable.pop_back();
      advance(rank, movable);
    }
    check_complete();
    sum_up();
    return std::move(result_);
  }

 private:
  struct Rank {
    size_t next = 0;
    double clock = 0;
    int64_t bytes = 0;
    double held = 0;
    std::array<int64_t, kOpenSends> open_sends{};
    size_t sends = 0;
  };
  // A cell tracks one microbatch on one stage, in one direction.
  struct Cell {
    size_t arrived = 0;
    double ready = 0;
    bool done = false;
    bool owes_weights = false;
    double finish = 0;
  };

  static bool has_backward(const std::vector<Action>& actions) {
    return std::ranges::any_of(actions, [](const Action& a) { return a.direction() == Direction::kBackward; });
  }

  Cell& cell(int stage, Direction direction, int microbatch) {
    return cells_[workload_.cell(stage, direction, microbatch)];
  }
  const Action* next(int rank) const {
    const std::vector<Action>& actions = schedule_.ranks[rank];
    return ranks_[rank].next < actions.size() ? &actions[ranks_[rank].next] : nullptr;
  }
  void fail(const Action& action, std::string_view what) {
    if (result_.fault.empty()) result_.fault = absl::StrCat(to_string(action), " ", what);
  }

  // Runs the rank's actions until it has to wait for another rank, which will later resume it.
  void advance(int rank, std::vector<int>& movable) {
    for (const Action* action; result_.fault.empty() && (action = next(rank)) != nullptr; ++ranks_[rank].next) {
      if (workload_.rank_of(action->stage) != rank) return fail(*action, "is on the wrong rank");
      if (!action->is_send() && !action->is_receive()) {
        compute(rank, *action);
        continue;
      }
      const int peer = workload_.rank_of(action->peer);
      const Action* other = next(peer);
      if (other == nullptr || !(action->is_send() ? other->is_receive() : other->is_send())) return;
      if (workload_.rank_of(other->peer) != rank) return;
      action->is_send() ? transfer(*action, *other) : transfer(*other, *action);
      ++ranks_[peer].next;
      movable.push_back(peer);
    }
  }

  void transfer(const Action& send, const Action& receive) {
    const Direction direction = send.direction();
    const Action::Kind kind = direction == Direction::kForward ? kReceiveValues : kReceiveGradients;
    if (receive != Action{kind, send.peer, send.microbatch, send.stage}) {
      return fail(send, absl::StrCat("lands in ", to_string(receive)));
    }
    const Workload::Peer* consumer = find_peer(workload_.consumers(send.stage, direction), send.peer);
    if (consumer == nullptr) return fail(send, "follows no link");
    if (!cell(send.stage, direction, send.microbatch).done) return fail(send, "runs before its input");
    deliver(send, *consumer);
    Rank& sender = ranks_[workload_.rank_of(send.stage)];
    sender.bytes += consumer->bytes - std::exchange(sender.open_sends[sender.sends++ % kOpenSends], consumer->bytes);
  }

  void deliver(const Action& from, const Workload::Peer& to) {
    Cell& target = cell(to.stage, from.direction(), from.microbatch);
    ++target.arrived;
    target.ready = std::max(target.ready, cell(from.stage, from.direction(), from.microbatch).finish + to.seconds);
    ranks_[workload_.rank_of(to.stage)].bytes += to.bytes;
  }

  void compute(int index, const Action& action) {
    const auto [kind, stage, microbatch, peer] = action;
    const Direction direction = action.direction();
    Cell& own = cell(stage, direction, microbatch);
    Rank& rank = ranks_[index];
    if (kind == kBackwardWeights) {
      if (!std::exchange(own.owes_weights, false)) return fail(action, "runs before its input");
    } else {
      const std::span<const Workload::Peer> producers = workload_.producers(stage, direction);
      if (std::exchange(own.done, true)) return fail(action, "runs twice");
      if (own.arrived != producers.size() || !cell(stage, Direction::kForward, microbatch).done) {
        return fail(action, "runs before its input");
      }
      for (const Workload::Peer& producer : producers) rank.bytes -= producer.bytes;
      own.owes_weights = kind == kBackwardInput;
    }

    Simulation::Rank& record = result_.ranks[index];
    const double start = std::max(rank.clock, own.ready);
    rank.clock = start + workload_.seconds(action);
    record.timeline.push_back({action, start, rank.clock});

    const auto [before, during, after] = levels(workload_.stage(stage).bytes, kind, training_);
    record.peak_bytes = std::max(record.peak_bytes, rank.bytes - before + during);
    rank.bytes += after - before;
    if (training_) rank.held += workload_.change_in_live(action);
    record.peak_microbatches = std::max(record.peak_microbatches, rank.held / workload_.stages_of(index).size());

    if (kind == kBackwardWeights) return;
    own.finish = rank.clock;
    for (const Workload::Peer& consumer : workload_.consumers(stage, direction)) {
      if (workload_.rank_of(consumer.stage) == index) deliver(action, consumer);
    }
  }

  void check_complete() {
    for (int rank = 0; rank < workload_.ranks(); ++rank) {
      if (const Action* action = next(rank)) fail(*action, "waits for ever");
    }
    for (int stage = 0; stage < workload_.stages(); ++stage) {
      for (int microbatch = 0; microbatch < workload_.microbatches(); ++microbatch) {
        const Cell& backward = cell(stage, Direction::kBackward, microbatch);
        if (!cell(stage, Direction::kForward, microbatch).done) fail({kForward, stage, microbatch}, "is left out");
        if (training_ && !backward.done) fail({kBackward, stage, microbatch}, "is left out");
        if (backward.owes_weights) fail({kBackwardWeights, stage, microbatch}, "is left out");
      }
    }
  }

  void sum_up() {
    double busiest = 0;
    double longest = 0;
    for (const Simulation::Rank& rank : result_.ranks) {
      if (rank.timeline.empty()) continue;
      double work = 0;
      for (const TimedAction& timed : rank.timeline) work += timed.finish - timed.start;
      busiest = std::max(busiest, work);
      longest = std::max(longest, rank.timeline.back().finish - rank.timeline.front().start);
      result_.step_time = std::max(result_.step_time, rank.timeline.back().finish);
    }
    result_.bubble_rate = longest > 0 ? std::max(1 - busiest / longest, 0.0) : 0;
  }

  const Workload& workload_;
  const Schedule& schedule_;
  bool training_;
  std::vector<Rank> ranks_;
  std::vector<Cell> cells_;
  Simulation result_;
};

}  // namespace

Simulation simulate(const Workload& workload, const Schedule& schedule) { return Simulator(workload, schedule).run(); }

}  // namespace pipewright
