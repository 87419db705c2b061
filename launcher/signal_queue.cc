#include "launcher/signal_queue.h"

#include <pthread.h>

#include <algorithm>

namespace pipewright {

SignalQueue::SignalQueue() {
  sigemptyset(&signals_);
  for (const int signal : {SIGINT, SIGQUIT, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2}) sigaddset(&signals_, signal);
  // Under nohup, SIGHUP is ignored and must stay so.
  if (struct sigaction action{}; sigaction(SIGHUP, nullptr, &action) == 0 && action.sa_handler != SIG_IGN)
    sigaddset(&signals_, SIGHUP);
  pthread_sigmask(SIG_BLOCK, &signals_, &previous_);
}

SignalQueue::~SignalQueue() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

int SignalQueue::take() const {
  const timespec no_wait{};
  return std::max(sigtimedwait(&signals_, nullptr, &no_wait), 0);
}

}  // namespace pipewright
