// The host twin of a GPU kernel is its very text, compiled for the CPU. Each of a block's threads is a coroutine, and
// they take turns at every shuffle and barrier.
#pragma once

#include <map>
#include <set>
#include <string>

#include "kernels/rows/launch.h"

namespace pipewright::testing {

class HostTwins {
 public:
  explicit HostTwins(const std::set<std::string>& texts);
  HostTwins(const HostTwins&) = delete;
  HostTwins& operator=(const HostTwins&) = delete;
  ~HostTwins();

  void run(const kernels::rows::Launch& launch) const;

 private:
  void* library_ = nullptr;
  std::map<std::string, void*> kernels_;
};

}  // namespace pipewright::testing
