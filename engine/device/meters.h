// These classes measure time and memory on any device.
#pragma once

#include <c10/core/Event.h>

#include <chrono>
#include <optional>
#include <string>

#include "engine/device/accelerator.h"

namespace pipewright {

// On a GPU, a stopwatch uses events in the current stream, and reading it waits for that stream.
class Stopwatch {
 public:
  explicit Stopwatch(at::Device device = at::kCPU);
  // Returns the time since the stopwatch was made.
  double seconds() const;

 private:
  at::Device device_;
  std::optional<c10::Event> event_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

// A meter counts the bytes in tensors, relative to when it was made. Making a meter resets the peak for all meters.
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
