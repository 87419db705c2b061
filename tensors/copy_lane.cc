#include "tensors/copy_lane.h"

#include <ATen/ATen.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include "tensors/tensor_type.h"

namespace pipewright {

using c10::impl::VirtualGuardImpl;

CopyLane::CopyLane(at::Device device) : stream_(VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)) {}

CopyLane::Copy CopyLane::to_host(const at::Tensor& tensor, at::Tensor host) const {
  const bool fits = host.defined() && host.is_pinned() && TensorType::of(host).same_view(TensorType::of(tensor));
  if (!fits) host = at::empty_like(tensor, tensor.options().device(at::kCPU).pinned_memory(true));
  return start(std::move(host), tensor);
}

CopyLane::Copy CopyLane::to_device(const at::Tensor& tensor) const {
  return start(at::empty_like(tensor, at::dtype(tensor.dtype()).device(stream_.device())), tensor);
}

const at::Tensor& CopyLane::await(const Copy& copy) const {
  copy.done.block(VirtualGuardImpl(stream_.device_type()).getStream(stream_.device()));
  return copy.tensor;
}

CopyLane::Copy CopyLane::start(at::Tensor to, const at::Tensor& from) const {
  const VirtualGuardImpl streams(stream_.device_type());
  c10::Event event(stream_.device_type());
  event.record(streams.getStream(stream_.device()));
  event.block(stream_);
  const c10::StreamGuard on_lane(stream_);
  to.copy_(from, /*non_blocking=*/true);
  // The device's allocator must not hand the memory out again before the copy is over.
  streams.recordDataPtrOnStream((to.is_cpu() ? from : to).storage().data_ptr(), stream_);
  event.record(stream_);
  return {std::move(to), std::move(event)};
}

}  // namespace pipewright
