#pragma once

#include <atomic>
#include <mutex>
#include <string>
#include <thread>

namespace pipewright {

// A pipe for a child's standard error. What comes through goes on to this process's, and its end is kept.
class Relay {
 public:
  Relay();
  // Passes on what is left.
  ~Relay();

  // For the child. It stays open here too, so the pipe never ends.
  int input() const { return ends_[1]; }
  // The last few lines.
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
