#include "engine/launch/launcher.h"

#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>
#include <absl/time/time.h>
#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>

#include "engine/launch/children.h"
#include "engine/launch/job_store.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kFailureToTerminate{3};  // For the other ranks to notice, and leave by themselves.
constexpr std::chrono::seconds kFailureToKill{5};
constexpr std::chrono::seconds kSignalToKill{10};
constexpr int kSignalStatus = 128;

// Holds signals back, to be taken one at a time. Threads that start meanwhile inherit the mask.
class SignalQueue {
 public:
  SignalQueue() {
    sigemptyset(&signals_);
    for (const int signal : {SIGCHLD, SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2})
      sigaddset(&signals_, signal);
    if (!is_ignored(SIGHUP)) sigaddset(&signals_, SIGHUP);   // nohup ignores it.
    if (is_ignored(SIGCHLD)) std::signal(SIGCHLD, SIG_DFL);  // Otherwise the kernel discards exit statuses.
    pthread_sigmask(SIG_BLOCK, &signals_, &previous_);
  }
  ~SignalQueue() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

  // Its number is 0 if none came within a short while.
  siginfo_t take() const {
    const timespec patience = absl::ToTimespec(absl::Milliseconds(100));
    siginfo_t signal{};
    return sigtimedwait(&signals_, &signal, &patience) < 0 ? siginfo_t{} : signal;
  }

 private:
  static bool is_ignored(int signal) {
    struct sigaction action{};
    return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_IGN;
  }

  sigset_t signals_;
  sigset_t previous_;
};

// A socket must not take the number of a standard stream that the caller closed.
void fill_standard_streams() {
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(stream, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
}

std::string describe_signal(int signal) { return absl::StrCat("signal ", signal, " (", strsignal(signal), ")"); }

JobResult describe_failure(const Children::Exit& exit, const JobStore& store) {
  const auto blame = [](int rank, std::string_view how) {
    absl::ConsumePrefix(&how, absl::StrCat("rank ", rank, ": "));
    return absl::StrCat("rank ", rank, " failed first: ", how);
  };
  if (exit.by_signal) {
    const char* hint = exit.code == SIGKILL ? " Did the machine run out of memory?" : "";
    return {kSignalStatus + exit.code,
            blame(exit.index, absl::StrCat("it was ended by ", describe_signal(exit.code), ".", hint))};
  }
  if (const auto report = store.first_report()) return {exit.code, blame(report->rank, report->message)};
  return {exit.code, blame(exit.index, absl::StrCat("it exited with status ", exit.code, "."))};
}

// Waits for the ranks. The first failure or signal decides the result, and sets the time that they have left.
class Supervisor {
 public:
  Supervisor(Children& ranks, const JobStore& store) : ranks_(ranks), store_(store) {}

  JobResult run(const SignalQueue& signals) {
    while (ranks_.running() > 0 && Clock::now() < kill_at_) {
      const siginfo_t signal = signals.take();
      if (signal.si_signo != 0 && signal.si_signo != SIGCHLD) pass_on(signal.si_signo);
      // Of several exits that one SIGCHLD stands for, it names the earliest.
      while (const auto exit = ranks_.take_exit(signal.si_pid)) note(*exit);
      if (Clock::now() >= terminate_at_) {
        ranks_.send(SIGTERM);
        terminate_at_ = Clock::time_point::max();
      }
    }
    return result_.value_or(JobResult{});
  }

 private:
  void note(const Children::Exit& exit) {
    if (exit.code == 0 || result_) return;
    result_ = describe_failure(exit, store_);
    terminate_at_ = Clock::now() + kFailureToTerminate;
    kill_at_ = Clock::now() + kFailureToKill;
  }

  void pass_on(int signal) {
    ranks_.send(signal);
    if (signal == SIGUSR1 || signal == SIGUSR2) return;
    if (signal == SIGTSTP) {
      std::raise(SIGSTOP);
      ranks_.send(SIGCONT);
    } else if (!result_) {
      result_ = {kSignalStatus + signal, absl::StrCat("the job was stopped by ", describe_signal(signal), ".")};
      kill_at_ = Clock::now() + kSignalToKill;
    } else if (signal == SIGINT) {
      kill_at_ = Clock::now();
    }
  }

  Children& ranks_;
  const JobStore& store_;
  std::optional<JobResult> result_;
  Clock::time_point terminate_at_ = Clock::time_point::max();
  Clock::time_point kill_at_ = Clock::time_point::max();
};

}  // namespace

JobResult launch(const LaunchOptions& options) {
  ABSL_CHECK(!options.command.empty());
  if (options.ranks < 1 || options.ranks > kMostRanks) {
    throw Error(absl::StrCat("the number of ranks must be from 1 to ", kMostRanks, ", not ", options.ranks, "."));
  }
  fill_standard_streams();
  const SignalQueue signals;  // Before the store starts its thread.
  const JobStore store;
  Children ranks;
  for (int rank = 0; rank < options.ranks; ++rank) {
    ranks.spawn(options.command, child_environment(store.environment_of(rank, options.ranks)));
  }
  return Supervisor(ranks, store).run(signals);
}

}  // namespace pipewright
