// A Supervisor waits for a machine's ranks to end, once for each start. The first failure or signal sets the time that
// they have left.
#pragma once

#include <absl/time/time.h>

#include "launcher/children.h"
#include "launcher/watch.h"

namespace pipewright {

class Supervisor {
 public:
  // `first` is the first of this machine's ranks. `grace` is their time to save after a signal.
  Supervisor(Children& ranks, Member first, JobStore store, Watch& watch, absl::Duration grace)
      : ranks_(ranks), first_(std::move(first)), store_(std::move(store)), watch_(watch), grace_(grace) {}

  // Returns when no rank is left or their time is up. `next_signal` sleeps for a moment, and gives a signal or 0.
  void run(absl::FunctionRef<int()> next_signal);
  // Returns the job's first failure so far, with what this machine knows of it. A signal counts as one.
  std::optional<Failure> outcome();

 private:
  void note(const Children::Exit& exit);
  void pass_on(int signal);
  bool send_to_members(int signal);
  void wind_down(const Failure& failure);

  Children& ranks_;
  Member first_;
  JobStore store_;
  Watch& watch_;
  absl::Duration grace_;

  std::map<int, Failure> exits_;  // The map is keyed by rank.
  std::optional<Failure> stop_;
  bool winding_down_ = false;
  absl::Time terminate_at_ = absl::InfiniteFuture();
  absl::Time kill_at_ = absl::InfiniteFuture();
};

// Returns the failure that a launcher reports when it is sent `signal`.
Failure stopped_by(int signal);

}  // namespace pipewright
