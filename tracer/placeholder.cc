#include "tracer/placeholder.h"

#include <absl/strings/str_cat.h>

#include "pipewright/error.h"
#include "tensors/device_label.h"

namespace pipewright {
namespace {

const c10::Storage& placeholder_storage() {
  static const auto& storage = *new c10::Storage(forbidden_storage(
      "raw access to the memory of an activation (data_ptr, accessor, printing) cannot be recorded: inside a step "
      "function it has a shape and no contents. Return it in StepOutput::tensors, read one number with item(), or make "
      "the code that needs the pointer a custom operator (TORCH_LIBRARY)."));
  return storage;
}

}  // namespace

Placeholder::Placeholder(const TensorType& type, Origin origin)
    : TensorImpl(c10::Storage(placeholder_storage()), kKeysWithoutContents, c10::scalarTypeToTypeMeta(type.dtype)),
      origin_(std::move(origin)) {
  set_sizes_and_strides(at::IntArrayRef(type.sizes), at::IntArrayRef(type.strides), type.offset);
}

at::Tensor Placeholder::make(const TensorType& type, Origin origin) {
  return at::detail::make_tensor<Placeholder>(type, std::move(origin));
}

const Placeholder* Placeholder::in(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const auto* placeholder = typeid(impl) == typeid(Placeholder) ? static_cast<const Placeholder*>(&impl) : nullptr;
  return placeholder != nullptr && placeholder->origin_.owner != nullptr ? placeholder : nullptr;
}

void Placeholder::fill(const at::Tensor& placeholder, const at::Tensor& contents) {
  c10::TensorImpl* impl = placeholder.unsafeGetTensorImpl();
  if (auto* own = dynamic_cast<Placeholder*>(impl)) own->origin_.owner = nullptr;
  impl->set_autograd_meta(nullptr);
  replace_contents(placeholder, contents);
}

c10::intrusive_ptr<c10::TensorImpl> Placeholder::shallow_copy_and_detach(const c10::VariableVersion& version,
                                                                         bool allow_metadata_change) const {
  if (origin_.owner == nullptr) return TensorImpl::shallow_copy_and_detach(version, allow_metadata_change);
  const TensorType type{.dtype = dtype().toScalarType(),
                        .offset = storage_offset(),
                        .sizes = at::DimVector(sizes()),
                        .strides = at::DimVector(strides())};
  auto copy = c10::make_intrusive<Placeholder>(type, origin_);
  copy->is_shallow_copy_ = copy->was_copied_ = was_copied_ = true;
  const at::Tensor tensor(copy);
  set_label(tensor, device());
  origin_.owner->copies.emplace_back(tensor.getIntrusivePtr());
  if (!copy->is_inference()) copy->set_version_counter(version);
  copy->set_allow_tensor_metadata_change(allow_metadata_change);
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> Placeholder::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                         bool allow_metadata_change) const {
  return shallow_copy_and_detach(version, allow_metadata_change);
}

void refuse_stray(const at::Tensor& tensor, const std::string& use) {
  const Placeholder* placeholder = Placeholder::in(tensor);
  if (placeholder == nullptr) {
    const auto& message = tensor.storage().unsafeGetStorageImpl()->get_extra_meta().custom_data_ptr_error_msg_;
    throw Error(absl::StrCat(use, " a tensor without contents: ", message.value_or("")));
  }
  const Placeholder::Origin& origin = placeholder->origin();
  throw Error(absl::StrCat(
      use,
      " an activation of another call of the step function, or of another thread: ", TensorType::of(tensor).to_string(),
      origin.op != nullptr ? " from " + origin.op->name : "", " ", origin.owner->model->describe_place(origin.anchor),
      ". It gets its contents only when the train_step, eval_step or run that made it has succeeded. To carry state "
      "from step to step, set microbatches=1, or return it in StepOutput::tensors and pass it in with the next "
      "batch."));
}

}  // namespace pipewright
