#pragma once

#include <csignal>

namespace pipewright {

// A SignalQueue blocks the signals that a launcher passes on, so that they can be taken one at a time. Threads that
// start meanwhile inherit the signal mask, so create the queue before any other thread.
class SignalQueue {
 public:
  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue();

  // Returns a pending signal, or 0 if there is none.
  int take() const;

 private:
  sigset_t signals_;
  sigset_t previous_;
};

}  // namespace pipewright
