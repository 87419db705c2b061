#include "tensors/evictable.h"

#include <ATen/ATen.h>

namespace pipewright {
namespace {

c10::DataPtr borrow(const c10::Storage& lender) {
  return {lender.mutable_data(), new c10::Storage(lender), [](void* kept) { delete static_cast<c10::Storage*>(kept); },
          lender.device()};
}

at::Tensor tensor_in(c10::Storage storage, c10::DispatchKeySet keys, const TensorType& type) {
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys, c10::scalarTypeToTypeMeta(type.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(type.sizes), at::IntArrayRef(type.strides),
                                                      type.offset);
  return tensor;
}

}  // namespace

at::Tensor with_own_storage(const at::Tensor& tensor) {
  const c10::Storage& lender = tensor.storage();
  return tensor_in({c10::Storage::use_byte_size_t(), lender.nbytes(), borrow(lender), lender.allocator()},
                   tensor.key_set(), TensorType::of(tensor));
}

Evictable::Evictable(const at::Tensor& tensor)
    : storage_(tensor.storage().getWeakStorageImpl()), keys_(tensor.key_set()), type_(TensorType::of(tensor)) {}

at::Tensor Evictable::tensor() const {
  c10::intrusive_ptr<c10::StorageImpl> storage = storage_.lock();
  return storage ? tensor_in(std::move(storage), keys_, type_) : at::Tensor();
}

void Evictable::evict() {
  if (const auto storage = storage_.lock()) storage->set_data_ptr_noswap({nullptr, storage->device()});
  is_evicted_ = true;
}

void Evictable::refill(const at::Tensor& contents) {
  if (!is_missed()) return;
  const at::Tensor source =
      TensorType::of(contents).same_view(type_)
          ? contents
          : at::empty_strided(type_.sizes, type_.strides, contents.options()).copy_(contents.detach());
  storage_.lock()->set_data_ptr_noswap(borrow(source.storage()));
  is_evicted_ = false;
}

}  // namespace pipewright
