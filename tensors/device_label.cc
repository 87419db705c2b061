#include "tensors/device_label.h"

#include <ATen/ATen.h>

#include "tensors/transfers.h"

namespace pipewright {
namespace {

// TensorImpl lets only its subclasses say where a tensor is.
struct Access : c10::TensorImpl {
  static void set(const at::Tensor& tensor, at::Device device, bool is_traced) {
    c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    impl._change_backend_component_keys(device);
    impl.*(&Access::device_opt_) = device;
    c10::DispatchKeySet& keys = impl.*(&Access::key_set_);
    keys = is_traced ? keys.add(kTracerKey) : keys.remove(kTracerKey);
  }
};

}  // namespace

void set_label(const at::Tensor& tensor, at::Device device) {
  Access::set(tensor, device, !device.is_cpu() || lacks_contents(tensor));
}

void honour_label(const at::Tensor& tensor) {
  if (!has_label(tensor) || lacks_contents(tensor)) return;
  const c10::Storage& storage = tensor.storage();
  if (storage.device().is_cpu()) {
    const c10::Storage moved = at::empty({0}, at::kByte).set_(storage).to(tensor.device()).storage();
    storage.set_data_ptr(moved.set_data_ptr({}));
    storage.unsafeGetStorageImpl()->set_allocator(moved.allocator());
  }
  Access::set(tensor, storage.device(), /*is_traced=*/false);
}

void keep_on_host(std::span<const at::Tensor> tensors) {
  std::vector<at::Tensor> copies(tensors.begin(), tensors.end());
  std::vector<at::Tensor*> wanted;
  for (at::Tensor& copy : copies) {
    if (is_on_gpu(copy) && copy.layout() == at::kStrided) wanted.push_back(&copy);
  }
  download(wanted);
  for (const at::Tensor* copy : wanted) {
    const at::Tensor& tensor = tensors[copy - copies.data()];
    set_label(*copy, tensor.device());
    replace_contents(tensor, *copy);
  }
}

Unlabelled::Unlabelled(const at::Tensor& tensor) {
  if (!has_label(tensor)) return;
  // An alias has taken the memory to the device.
  if (!tensor.storage().device().is_cpu()) {
    honour_label(tensor);
    return;
  }
  label_ = tensor.device();
  set_label(tensor_ = tensor, at::kCPU);
}

Unlabelled::~Unlabelled() {
  if (tensor_.defined()) set_label(tensor_, label_);
}

}  // namespace pipewright
