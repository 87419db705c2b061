#include "launcher/stop_signal.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <ctime>
#include <utility>

namespace pipewright {
namespace {

constexpr std::array kSignals{SIGTERM, SIGUSR1};
constexpr std::time_t kSecondsToSave = 600;

std::atomic<int> signals = 0;
std::atomic<int> latest = 0;
std::atomic<std::time_t> latest_time = 0;
std::atomic<pid_t> served_rank = 0;
int listeners = 0;
std::array<struct sigaction, kSignals.size()> previous;

}  // namespace

StopSignal::StopSignal() : seen_(signals) {
  if (listeners++ > 0) return;
  struct sigaction action{};
  action.sa_handler = [](int signal) {
    latest = signal;
    latest_time = std::time(nullptr);
    ++signals;
  };
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous[i]);
}

StopSignal::~StopSignal() {
  if (--listeners > 0) return;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous[i], nullptr);
}

bool StopSignal::are_fatal() {
  return std::ranges::all_of(kSignals, [](int signal) {
    struct sigaction action{};
    return sigaction(signal, nullptr, &action) == 0 && action.sa_handler == SIG_DFL;
  });
}

bool StopSignal::is_stopping() { return std::time(nullptr) < latest_time + kSecondsToSave; }

bool StopSignal::came() const { return signals > seen_; }

int StopSignal::take() {
  const int count = signals;
  return std::exchange(seen_, count) < count ? latest.load() : 0;
}

void leave_stop_signals_to(pid_t rank) {
  served_rank = rank;
  struct sigaction action{};
  action.sa_sigaction = [](int signal, siginfo_t* info, void*) {
    if (signal == SIGTERM && info->si_pid == served_rank) _exit(0);
  };
  action.sa_flags = SA_RESTART | SA_SIGINFO;
  for (const int signal : kSignals) sigaction(signal, &action, nullptr);
}

}  // namespace pipewright
