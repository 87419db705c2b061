// Through its Membership, a launched rank meets the other ranks of its job and learns that the job has failed.
//
// Once a failure is known, the rank's connections are closed, so that its next collective call throws the first cause.
// A rank that makes no such call within a moment is ended.
#pragma once

#include "launcher/environment.h"
#include "launcher/nccl_error.h"
#include "launcher/watch.h"

namespace pipewright {

class Membership {
 public:
  // Returns when all ranks have come. `close_connections` is called on another thread.
  Membership(const RankEnvironment& environment, std::function<void()> close_connections);
  ~Membership();

  // The back ends exchange addresses through this store, and listen on this address.
  const c10::intrusive_ptr<c10d::Store>& store() const { return backend_store_; }
  const std::string& address() const { return address_; }
  std::atomic<int>& waiting() { return watch_->waiting(); }

  bool has_failed() const { return watch_->first_failure().has_value(); }
  // Each returns the job's first failure, which the caller passes on to the program.
  Failure fail(const std::exception_ptr& cause);
  Failure lose_link(std::string_view message, bool timed_out);

  // NCCL's transfers fail while no call is there to throw. From now on a thread calls `poll` several times a second,
  // and what that throws is a failure of this rank. `poll` returns whether transfers are under way, which counts as
  // waiting for other ranks. Call this at most once.
  void monitor(std::function<bool()> poll);

  // Call when the process is about to exit because of `cause`. Publishes the cause, and sees to it that the first
  // failure is printed. Returns false if this process is not a member of a job; the cause is then the caller's to
  // print.
  static bool report(const std::exception_ptr& cause);
  // From now on an exception that nothing catches goes to `report`, or else is printed, and the process exits with 1.
  static void report_uncaught_exceptions();

 private:
  JobStore find_store(const Rendezvous& rendezvous, const LaunchSettings& settings);
  void meet(const Rendezvous& rendezvous, const JobStore& store);
  Failure publish(const std::exception_ptr& cause);
  Failure publish(const NcclError& error);
  Failure tell(const Failure& first);
  void end_if_untold(const Failure& first);
  void say_last_words(const Failure& first) const;
  void leave();
  bool serves() const { return !environment_.launcher_serves_store && environment_.rank == 0; }

  RankEnvironment environment_;
  Member member_;
  std::function<void()> close_connections_;
  std::string address_;
  std::string prefix_;
  std::optional<JobStore> root_;
  std::optional<JobStore> store_;
  c10::intrusive_ptr<c10d::Store> backend_store_;
  std::once_flag telling_;
  absl::Notification told_;
  std::optional<Watch> watch_;
  absl::Notification leaving_;
  // The watch's own thread cannot poll, since it must go on beating while a failure's cause is looked for.
  std::thread monitor_;
};

}  // namespace pipewright
