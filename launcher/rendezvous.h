// The members of a job meet on the job store. They are its ranks, and on several machines its launchers too.
#pragma once

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>

#include "launcher/job_store.h"

namespace pipewright {

// A Member is one of `size` ranks, or of `size` nodes.
struct Member {
  std::string kind;  // The kind is "rank" or "node".
  int index;
  int size;
  int ranks_each = 1;

  std::string key(std::string_view topic, int other) const { return absl::StrCat(kind, "/", topic, "/", other); }
  std::vector<std::string> read_all(const JobStore& store, std::string_view topic) const {
    return store.get_all(absl::StrCat(kind, "/", topic, "/"), size);
  }
  // Returns an empty string if member `other` has not arrived.
  std::string host_of(const JobStore& store, int other) const;
};

// Returns a name that differs from that of any other process.
std::string unique_name();

// Each wait calls `pause` between its tries. That function sleeps for a moment, or throws to end the wait.
class Rendezvous {
 public:
  using Pause = absl::FunctionRef<void()>;

  // `hint` follows each message about members that are missing.
  Rendezvous(Member member, absl::Duration timeout, std::string_view hint = "")
      : member_(std::move(member)), timeout_(timeout), hint_(hint) {}

  // `locate` gives the address, once that is known.
  JobStore reach(absl::FunctionRef<std::optional<Endpoint>()> locate, absl::Duration patience, Pause pause) const;
  // Waits for a value that the first member sets.
  std::string await(const JobStore& store, const std::string& key, Pause pause) const;
  // Takes this member's place. Throws an Error if the place is taken, or if `job` is not what the store has at
  // `job_key`.
  void enter(const JobStore& store, const std::string& job_key, const std::string& job, Pause pause) const;
  // Throws a Blame for the first missing member, unless all members arrive in time.
  void await_all(const JobStore& store, Pause pause) const;

 private:
  bool is_late() const { return absl::Now() > start_ + timeout_; }

  Member member_;
  absl::Duration timeout_;
  std::string hint_;
  absl::Time start_ = absl::Now();
};

}  // namespace pipewright
