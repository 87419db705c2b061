#include "launcher/supervisor.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>

#include <csignal>
#include <cstring>

namespace pipewright {
namespace {

// After a failure, the ranks have this long to notice it by themselves.
constexpr absl::Duration kFailureToTerminate = absl::Seconds(3);
constexpr absl::Duration kFailureToKill = absl::Seconds(4);
constexpr int kSignalStatus = 128;

std::string describe_signal(int signal) { return absl::StrCat("signal ", signal, " (", strsignal(signal), ")"); }

}  // namespace

Failure stopped_by(int signal) {
  Failure failure =
      make_failure(Failure::STOPPED, 0, host_name(),
                   absl::StrCat("the job was stopped by ", describe_signal(signal), " on ", host_name(), "."));
  failure.set_status(kSignalStatus + signal);
  return failure;
}

void Supervisor::run(absl::FunctionRef<int()> next_signal) {
  while (ranks_.running() > 0 && absl::Now() < kill_at_) {
    if (const int signal = next_signal()) pass_on(signal);
    while (const auto exit = ranks_.take_exit()) note(*exit);
    if (const std::optional<Failure> failure = watch_.first_failure(); failure && !stop_) wind_down(*failure);
    if (absl::Now() >= terminate_at_) {
      ranks_.send(SIGTERM);
      terminate_at_ = absl::InfiniteFuture();
    }
  }
}

std::optional<Failure> Supervisor::outcome() {
  if (stop_) return stop_;
  std::optional<Failure> first = watch_.first_failure();
  if (!first || first->kind() == Failure::STOPPED || !exits_.contains(first->rank())) return first;
  const Failure& exit = exits_.at(first->rank());
  return first->kind() == Failure::GONE ? exit : first;
}

void Supervisor::note(const Children::Exit& exit) {
  Member rank = first_;
  rank.index += exit.index;
  if (exit.code == 0) {
    try {
      if (!watch_.first_failure()) Watch::mark_left(store_, rank);
    } catch (const StoreLost& lost) {
      watch_.publish(lost);
    }
    return;
  }
  std::string how = exit.by_signal ? absl::StrCat("it was ended by ", describe_signal(exit.code), ".",
                                                  exit.code == SIGKILL ? " Did the machine run out of memory?" : "")
                                   : absl::StrCat("it exited with status ", exit.code, ".");
  if (const std::string tail = ranks_.end_of_stderr(exit.index); !tail.empty())
    absl::StrAppend(&how, " The end of its stderr:\n", tail);
  Failure& failure = exits_[rank.index] = make_failure(Failure::TOLD, rank.index, host_name(), how);
  failure.set_status(exit.by_signal ? kSignalStatus + exit.code : exit.code);
  watch_.publish(stop_.value_or(failure));
}

void Supervisor::wind_down(const Failure& failure) {
  if (std::exchange(winding_down_, true)) return;
  terminate_at_ = absl::Now() + kFailureToTerminate;
  kill_at_ = absl::Now() + kFailureToKill;
  const int index = failure.rank() - first_.index;
  if (failure.kind() == Failure::SILENT && index >= 0 && index < ranks_.count()) ranks_.kill(index);
}

// A signal that asks to save would end a wrapper script or a data loader's workers, and with them the rank. So it goes
// to just the processes that have joined the job, once all have.
bool Supervisor::send_to_members(int signal) {
  std::vector<pid_t> ids(ranks_.count());
  try {
    for (int index = first_.index; pid_t& id : ids) {
      if (watch_.first_failure() || !absl::SimpleAtoi(store_.get(first_.key("process", index++)), &id) ||
          !ranks_.include(id))
        return false;
    }
  } catch (const StoreLost&) {
    return false;
  }
  for (const pid_t id : ids) kill(id, signal);
  return true;
}

void Supervisor::pass_on(int signal) {
  const bool asks_to_save = signal == SIGTERM || signal == SIGUSR1 || signal == SIGUSR2;
  if (!asks_to_save || !send_to_members(signal)) ranks_.send(signal);
  if (signal == SIGUSR1 || signal == SIGUSR2) return;
  if (signal == SIGTSTP) {
    std::raise(SIGSTOP);
    ranks_.send(SIGCONT);
  } else if (!stop_) {
    stop_ = stopped_by(signal);
    kill_at_ = std::min(kill_at_, absl::Now() + grace_);
  } else if (signal == SIGINT) {
    kill_at_ = absl::Now();
  }
}

}  // namespace pipewright
