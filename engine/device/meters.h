// Time and memory on any device.
#pragma once

#include <c10/core/Event.h>

#include <chrono>
#include <optional>
#include <string>

#include "engine/device/accelerator.h"

namespace pipewright {

// On a GPU it goes by events in the current stream, and reading it waits for that.
class Stopwatch {
 public:
  explicit Stopwatch(at::Device device = at::kCPU);
  // Since it was made.
  double seconds() const;

 private:
  at::Device device_;
  std::optional<c10::Event> event_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// Follows the bytes in tensors, counted from what they were when it was made. The peak is that of the latest meter.
class MemoryMeter {
 public:
  explicit MemoryMeter(at::Device device);

  int64_t bytes() const { return usage().bytes - start_; }
  int64_t peak() const { return usage().peak - start_; }

 private:
  Accelerator::Usage usage() const;

  at::Device device_;
  int64_t start_;
};

}  // namespace pipewright
