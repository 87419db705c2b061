#include "tensors/contents.h"

#include "pipewright/error.h"

namespace pipewright {
namespace {

void forbid(const c10::Storage& storage, const std::string& message) {
  storage.unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      detail::in_program_names(message));
}

}  // namespace

c10::Storage forbidden_storage(const std::string& message, c10::DataPtr context) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0, std::move(context));
  forbid(storage, message);
  return storage;
}

at::Tensor without_contents(const TensorType& type, c10::Storage storage) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), kKeysWithoutContents,
                                                               c10::scalarTypeToTypeMeta(type.dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(type.sizes), at::IntArrayRef(type.strides),
                                                      type.offset);
  return tensor;
}

void release_contents(const at::Tensor& parameter, const std::string& message) {
  restore_contents(parameter, without_contents(TensorType::of(parameter), forbidden_storage(message)));
}

void restore_contents(const at::Tensor& parameter, const at::Tensor& contents) {
  parameter.mutable_grad().reset();
  replace_contents(parameter, contents);
}

void replace_contents(const at::Tensor& tensor, const at::Tensor& contents) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(contents.getIntrusivePtr());
}

void forbid_access(const at::Tensor& tensor, const std::string& message) {
  tensor.storage().mutable_data();  // This ends a WriteWatch, which could not do so itself afterwards.
  forbid(tensor.storage(), message);
}

}  // namespace pipewright
