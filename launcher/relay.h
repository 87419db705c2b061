#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <thread>

namespace pipewright {

// A Relay is a pipe for a child's standard error. It forwards the output to this process's standard error, and keeps
// the last part.
class Relay {
 public:
  Relay();
  // Passes on what is left.
  ~Relay();

  // Returns the descriptor that the child writes to. It stays open here too, so the pipe never ends.
  int input() const { return ends_[1]; }
  // Returns the last few lines of the output.
  std::string tail();

 private:
  void drain();

  int ends_[2]{-1, -1};
  std::mutex mutex_;
  std::string tail_;
  std::atomic<bool> stop_ = false;
  std::thread thread_;
};

}  // namespace pipewright
