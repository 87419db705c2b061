#include "scheduler/timeline.h"

#include <absl/log/absl_check.h>

#include <functional>
#include <queue>
#include <tuple>

namespace pipewright {
namespace {

class Simulation {
 public:
  Simulation(const Workload& workload, const Schedule& order)
      : workload_(workload),
        order_(order),
        ranks_(workload.ranks()),
        arrived_(size_t{2} * workload.stages() * workload.microbatches()) {}

  std::vector<TimedAction> run() {
    std::vector<TimedAction> timeline;
    for (int rank = 0; rank < workload_.ranks(); ++rank) try_start(rank, 0);
    while (!running_.empty()) {
      const auto [now, rank, start] = running_.top();
      running_.pop();
      const Action& action = order_.ranks[rank][ranks_[rank].next++];
      ranks_[rank].busy = false;
      timeline.push_back({action, start, now});

      if (action.kind == Action::Kind::kForward) ++arrived({Action::Kind::kBackward, action.stage, action.microbatch});
      for (const int stage : workload_.consumers(action)) {
        ++arrived({action.kind, stage, action.microbatch});
        try_start(workload_.rank_of(stage), now);
      }
      try_start(rank, now);
    }
    for (int rank = 0; rank < workload_.ranks(); ++rank) {
      ABSL_CHECK(finished(rank)) << to_string(order_.ranks[rank][ranks_[rank].next]) << " can never start";
    }
    return timeline;
  }

 private:
  struct Rank {
    size_t next = 0;
    bool busy = false;
  };
  using Event = std::tuple<double, int, double>;  // finish, rank, start

  bool finished(int rank) const { return ranks_[rank].next == order_.ranks[rank].size(); }

  // How many of the actions that this one needs have finished. A backward also needs its own forward.
  int& arrived(const Action& action) {
    const size_t cell = static_cast<size_t>(action.stage) * workload_.microbatches() + action.microbatch;
    return arrived_[2 * cell + (action.kind == Action::Kind::kBackward)];
  }

  void try_start(int rank, double now) {
    if (ranks_[rank].busy || finished(rank)) return;
    const Action& action = order_.ranks[rank][ranks_[rank].next];
    if (arrived(action) < std::ssize(workload_.producers(action)) + (action.kind == Action::Kind::kBackward)) return;
    ranks_[rank].busy = true;
    running_.emplace(now + workload_.seconds(action), rank, now);
  }

  const Workload& workload_;
  const Schedule& order_;
  std::vector<Rank> ranks_;
  std::vector<int> arrived_;
  std::priority_queue<Event, std::vector<Event>, std::greater<>> running_;
};

}  // namespace

std::vector<TimedAction> time_actions(const Workload& workload, const Schedule& order) {
  return Simulation(workload, order).run();
}

}  // namespace pipewright
