// These guards set the thread's grad mode and autocast for as long as they live.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/GradMode.h>
#include <c10/core/ScalarType.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <optional>

namespace pipewright {

// A ModeGuard sets grad mode, and turns autocast off on every device.
class ModeGuard {
 public:
  explicit ModeGuard(bool grad_mode) : grad_mode_(grad_mode) {}

 private:
  c10::AutoGradMode grad_mode_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

// An AutocastGuard turns one device's autocast on with a dtype, or off without one.
class AutocastGuard {
 public:
  AutocastGuard(c10::DeviceType device, std::optional<c10::ScalarType> dtype);
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;
  ~AutocastGuard();

 private:
  c10::DeviceType device_;
  bool was_enabled_;
  bool was_caching_;
  c10::ScalarType old_dtype_;
};

// Returns the dtype of the device's autocast, or nothing if that is off.
std::optional<c10::ScalarType> autocast_dtype(c10::DeviceType device);

}  // namespace pipewright
