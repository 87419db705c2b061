#include "tensors/transfers.h"

#include <ATen/ATen.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "tensors/tensor_type.h"

namespace pipewright {
namespace {

// Only a copy from or to pinned memory runs in the order of the device's stream, while the host goes on.
at::Tensor pinned_like(const at::Tensor& tensor) {
  return at::empty_like(tensor, tensor.options().device(at::kCPU).pinned_memory(true));
}

}  // namespace

at::Tensor upload(const at::Tensor& tensor, at::Device device) {
  if (device.is_cpu() || tensor.unsafeGetTensorImpl()->is_wrapped_number()) return tensor;
  if (tensor.layout() != at::kStrided || device.is_meta()) return tensor.to(device);
  const at::Tensor block = without_repeats(tensor);
  return pinned_like(block).copy_(block).to(device, block.scalar_type(), /*non_blocking=*/true).expand(tensor.sizes());
}

void download(std::span<at::Tensor* const> tensors) {
  std::vector<at::Tensor*> under_way;
  std::optional<at::Device> device;
  for (at::Tensor* tensor : tensors) {
    if (!tensor->defined() || tensor->is_cpu()) continue;
    if (tensor->layout() != at::kStrided || tensor->device() != device.value_or(tensor->device())) {
      *tensor = tensor->detach().cpu();
      continue;
    }
    device = tensor->device();
    *under_way.emplace_back(tensor) = pinned_like(*tensor).copy_(tensor->detach(), /*non_blocking=*/true);
  }
  if (!device) return;

  c10::Event arrival(device->type());
  arrival.record(c10::impl::VirtualGuardImpl(device->type()).getStream(*device));
  arrival.synchronize();
  // Pinned memory is scarce, and the tensors may be kept.
  for (at::Tensor* tensor : under_way) *tensor = at::empty_like(*tensor).copy_(*tensor);
}

}  // namespace pipewright
