#pragma once

#include <csignal>

namespace pipewright {

// Holds back the signals that a launcher passes on, to be taken one at a time. Threads that start meanwhile inherit
// that; make it before there are others.
class SignalQueue {
 public:
  SignalQueue();
  SignalQueue(const SignalQueue&) = delete;
  SignalQueue& operator=(const SignalQueue&) = delete;
  ~SignalQueue();

  // 0 if none is waiting.
  int take() const;

 private:
  sigset_t signals_;
  sigset_t previous_;
};

}  // namespace pipewright
