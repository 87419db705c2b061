#include "tensors/modes.h"

#include <ATen/autocast_mode.h>

namespace pipewright {

ModeGuard::ModeGuard(bool grad_mode, std::optional<at::ScalarType> autocast, at::DeviceType device)
    : grad_mode_(grad_mode),
      device_(device),
      was_autocast_(at::autocast::is_autocast_enabled(device_)),
      was_caching_(at::autocast::is_autocast_cache_enabled()),
      old_dtype_(at::autocast::get_autocast_dtype(device_)) {
  at::autocast::set_autocast_enabled(device_, autocast.has_value());
  at::autocast::set_autocast_dtype(device_, autocast.value_or(old_dtype_));
  at::autocast::set_autocast_cache_enabled(false);
}

ModeGuard::~ModeGuard() {
  at::autocast::set_autocast_enabled(device_, was_autocast_);
  at::autocast::set_autocast_dtype(device_, old_dtype_);
  at::autocast::set_autocast_cache_enabled(was_caching_);
}

std::optional<at::ScalarType> ModeGuard::current_autocast() {
  if (!at::autocast::is_autocast_enabled(at::kCPU)) return std::nullopt;
  return at::autocast::get_autocast_dtype(at::kCPU);
}

}  // namespace pipewright
