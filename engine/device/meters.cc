#include "engine/device/meters.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "engine/memory/allocator.h"
#include "engine/memory/meta_allocator.h"

namespace pipewright {
namespace {

c10::Event event_now(at::Device device) {
  c10::Event event(device.type(), c10::EventFlag::BACKEND_DEFAULT);
  event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  return event;
}

}  // namespace

Stopwatch::Stopwatch(at::Device device) : device_(device) {
  if (!device.is_cpu() && !device.is_meta()) event_ = event_now(device);
}

double Stopwatch::seconds() const {
  if (!event_) return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  const c10::Event now = event_now(device_);
  now.synchronize();
  return event_->elapsedTime(now) / 1000;
}

MemoryMeter::MemoryMeter(at::Device device) : device_(device), start_(usage().bytes) {
  device.is_cpu()    ? reset_peak_of_cpu_tensors()
  : device.is_meta() ? reset_peak_of_meta_tensors()
                     : Accelerator::get()->reset_peak(device);
}

Accelerator::Usage MemoryMeter::usage() const {
  if (device_.is_meta()) return {bytes_in_meta_tensors(), peak_of_meta_tensors()};
  return device_.is_cpu() ? Accelerator::Usage{bytes_in_cpu_tensors(), peak_of_cpu_tensors()}
                          : Accelerator::get()->usage(device_);
}

}  // namespace pipewright
