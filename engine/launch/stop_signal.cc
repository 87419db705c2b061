#include "engine/launch/stop_signal.h"

#include <array>
#include <atomic>
#include <csignal>

namespace pipewright {
namespace {

constexpr std::array kSignals{SIGTERM, SIGUSR1};

std::atomic<int> signals = 0;
int listeners = 0;
std::array<struct sigaction, kSignals.size()> previous;

}  // namespace

StopSignal::StopSignal() : earlier_(signals) {
  if (listeners++ > 0) return;
  struct sigaction action{};
  action.sa_handler = [](int) { ++signals; };
  action.sa_flags = SA_RESTART;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &previous[i]);
}

StopSignal::~StopSignal() {
  if (--listeners > 0) return;
  for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &previous[i], nullptr);
}

bool StopSignal::came() const { return signals > earlier_; }

}  // namespace pipewright
