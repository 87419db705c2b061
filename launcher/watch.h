// A Watch runs a thread that writes one member's heartbeat (its "pulse") to the job store, checks that of the next
// member, and looks out for the first failure.
//
// The pulse does not depend on what the process's other threads do, so a rank that is slow, or busy in its own code,
// is not taken for frozen.
#pragma once

#include <absl/synchronization/notification.h>

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "launcher/failure.h"
#include "launcher/rendezvous.h"

namespace pipewright {

class Watch {
 public:
  // If `served_by_rank_zero` is set, the store ends with that rank, which may finish before the others. `on_failure` is
  // called once, on the watch's thread. `check` is called on that thread at every beat, and what it returns is
  // published.
  Watch(JobStore store, Member member, bool served_by_rank_zero, std::function<void(const Failure&)> on_failure = {},
        std::function<std::optional<Failure>()> check = {});
  // Marks this member as having left.
  ~Watch();

  // Marks a member as having left, in case it could not do so itself.
  static void mark_left(const JobStore& store, const Member& member);
  // Returns whether all members that arrived have left.
  static bool all_left(const JobStore& store, const Member& member);

  // Both return the first failure. `first_failure` uses what has been seen so far, and `look` reads the store first.
  std::optional<Failure> first_failure() const;
  std::optional<Failure> look();
  // Each returns the first failure, which may differ from the one given.
  Failure publish(const Failure& failure);
  Failure publish(const StoreLost& lost);
  // A broken link is the effect of a failure. This gives the cause a moment to be published, and then looks for it.
  Failure explain(const Failure& broken_link, bool timed_out);

  // Returns the count of this member's threads that wait for another member's tensors.
  std::atomic<int>& waiting() { return waiting_; }

 private:
  void run();
  void beat();
  Failure keep(Failure failure);
  Failure blame(Failure::Kind kind, int other, std::string_view fault) const;
  std::optional<Failure> find_cause(bool timed_out);

  JobStore store_;
  Member member_;
  bool served_by_rank_zero_;
  std::function<void(const Failure&)> on_failure_;
  std::function<std::optional<Failure>()> check_;
  std::atomic<int> waiting_ = 0;
  std::atomic<bool> store_lost_ = false;

  // Only the thread uses these.
  int64_t beats_ = 0;
  int64_t beats_since_waiting_ = 0;
  std::string felt_;
  absl::Duration unchanged_;

  mutable std::mutex mutex_;
  std::optional<Failure> first_;
  absl::Notification stop_;
  std::thread thread_;
};

}  // namespace pipewright
