#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/DeviceType.h>
#include <c10/core/ScalarType.h>

#include <optional>

namespace pipewright {

// A ModeGuard sets grad mode and autocast for as long as it lives.
class ModeGuard {
 public:
  ModeGuard(bool grad_mode, std::optional<at::ScalarType> autocast, at::DeviceType device = at::kCPU);
  ModeGuard(const ModeGuard&) = delete;
  ModeGuard& operator=(const ModeGuard&) = delete;
  ~ModeGuard();

  static std::optional<at::ScalarType> current_autocast();

 private:
  at::AutoGradMode grad_mode_;
  at::DeviceType device_;
  bool was_autocast_;
  bool was_caching_;
  at::ScalarType old_dtype_;
};

}  // namespace pipewright
