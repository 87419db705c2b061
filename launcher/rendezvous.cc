#include "launcher/rendezvous.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/time/clock.h>

#include <map>
#include <random>

#include "launcher/failure.h"

namespace pipewright {
namespace {

constexpr absl::Duration kQuietWait = absl::Seconds(20);
constexpr std::string_view kMoreTime = "For more time, set PIPEWRIGHT_RENDEZVOUS_SECONDS.";

// A place holds "HOST UNIQUE-NAME".
std::string host_in(const std::string& place) { return place.substr(0, place.find(' ')); }

// Returns text such as "ranks 0-3, 7".
std::string list(const std::string& kind, const std::vector<int>& members) {
  std::vector<std::string> runs;
  for (size_t begin = 0, last = 0; begin < members.size(); begin = ++last) {
    while (last + 1 < members.size() && members[last + 1] == members[last] + 1) ++last;
    runs.push_back(begin == last ? absl::StrCat(members[begin]) : absl::StrCat(members[begin], "-", members[last]));
  }
  return absl::StrCat(kind, members.size() == 1 ? " " : "s ", absl::StrJoin(runs, ", "));
}

}  // namespace

std::string Member::host_of(const JobStore& store, int other) const { return host_in(store.get(key("place", other))); }

std::string unique_name() {
  std::random_device random;
  return absl::StrCat(absl::Hex(random()), absl::Hex(random()));
}

JobStore Rendezvous::reach(absl::FunctionRef<std::optional<Endpoint>()> locate, absl::Duration patience,
                           Pause pause) const {
  for (bool told = false;; pause()) {
    const std::optional<Endpoint> endpoint = locate();
    if (std::optional<JobStore> store = endpoint ? JobStore::connect(*endpoint, patience) : std::nullopt)
      return *std::move(store);
    const std::string where =
        absl::StrCat("the rendezvous of ", member_.kind, " 0", endpoint ? " at " + endpoint->to_string() : "");
    if (is_late()) {
      throw Error(
          absl::StrFormat("%s %d of %d, on %s, could not reach %s in %s. Check that %s 0 was started, that the address "
                          "is its own, and that no firewall blocks the port. %s",
                          member_.kind, member_.index, member_.size, host_name(), where, absl::FormatDuration(timeout_),
                          member_.kind, kMoreTime));
    }
    if (absl::Now() > start_ + kQuietWait && !std::exchange(told, true))
      absl::FPrintF(stderr, "pipewright: still trying to reach %s\n", where);
  }
}

std::string Rendezvous::await(const JobStore& store, const std::string& key, Pause pause) const {
  for (;; pause()) {
    if (std::string value = store.get(key); !value.empty()) return value;
    if (is_late()) {
      throw Blame(0, absl::StrFormat("it did not come to the rendezvous at %s in %s. Check that it was started, and "
                                     "that the port is this job's. %s",
                                     store.endpoint().to_string(), absl::FormatDuration(timeout_), kMoreTime));
    }
  }
}

void Rendezvous::enter(const JobStore& store, const std::string& job_key, const std::string& job, Pause pause) const {
  const std::string refusal = absl::StrFormat("%s %d was turned away from the rendezvous at %s: ", member_.kind,
                                              member_.index, store.endpoint().to_string());
  if (const std::string theirs = await(store, job_key, pause); theirs != job) {
    throw Error(absl::StrCat(refusal, "that is job ", theirs, ", and this is job ", job,
                             ". Give each job a port of its own. If both are one job, start the same command "
                             "everywhere, or set the same PIPEWRIGHT_JOB_ID."));
  }
  const std::string place = absl::StrCat(host_name(), " ", unique_name());
  if (const std::string holder = store.claim(member_.key("place", member_.index), place); holder != place) {
    throw Error(
        absl::StrCat(refusal, "a process on ", host_in(holder), " has that place. Give each ", member_.kind,
                     " its own number. A program that a rank starts must not inherit its launcher's variables."));
  }
}

void Rendezvous::await_all(const JobStore& store, Pause pause) const {
  bool told = false;
  for (int next = 0; next < member_.size;) {
    if (!member_.host_of(store, next).empty()) {
      ++next;
      continue;
    }
    // Only a launcher sets the pulse of a member that never came.
    const bool exited = !store.get(member_.key("pulse", next)).empty() && member_.host_of(store, next).empty();
    const bool fails = exited || is_late();
    if (fails || (absl::Now() > start_ + kQuietWait && !std::exchange(told, true))) {
      std::map<std::string, std::vector<int>> by_host;
      for (int index = 0; const std::string& place : member_.read_all(store, "place"))
        by_host[host_in(place)].push_back(index++);
      const auto missing = by_host.extract("");
      if (missing.empty()) return;
      const auto add = [&](std::string* text, const auto& entry) {
        absl::StrAppend(text, list(member_.kind, entry.second), " on ", entry.first);
      };
      const std::string roll = absl::StrFormat("the rendezvous at %s expects %d %ss. Came: %s. Missing: %s.",
                                               store.endpoint().to_string(), member_.size, member_.kind,
                                               absl::StrJoin(by_host, "; ", add), list(member_.kind, missing.mapped()));
      if (exited) throw Blame(next, absl::StrCat("it exited without calling World::join, but ", roll));
      if (fails) {
        throw Blame(
            next * member_.ranks_each,
            absl::StrCat("it did not come in ", absl::FormatDuration(timeout_), ": ", roll,
                         " Check that those were started with this address, and that no firewall blocks the port. ",
                         kMoreTime, hint_));
      }
      if (member_.index == 0 || (next == 0 && member_.index == 1))
        absl::FPrintF(stderr, "pipewright: still waiting: %s%s\n", roll, hint_);
    }
    pause();
  }
}

}  // namespace pipewright
