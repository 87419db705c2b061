#include "tensors/deferred.h"

#include "tensors/contents.h"

namespace pipewright {
namespace {

using Context = std::shared_ptr<const Source>;

void delete_context(void* context) { delete static_cast<Context*>(context); }

}  // namespace

c10::Storage deferred_storage(std::shared_ptr<const Source> source) {
  return forbidden_storage(
      "it is deferred, and gets them only on the ranks that own it, when the model is planned. Do this inside the "
      "function that `deferred` calls, with operators rather than pointers, or after prepare() on local_parameters().",
      {nullptr, new Context(std::move(source)), delete_context, at::kCPU});
}

const Source* source_of(const at::Tensor& tensor) {
  if (!tensor.defined() || !lacks_contents(tensor)) return nullptr;
  const Context* context =
      tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Context>(delete_context);
  return context != nullptr ? context->get() : nullptr;
}

at::Tensor contents_of(const at::Tensor& tensor) {
  const Source* source = source_of(tensor);
  return source != nullptr ? source->read(TensorType::of(tensor)) : tensor.tensor_data();
}

void fill_deferred(const at::Tensor& tensor) {
  if (source_of(tensor) != nullptr) restore_contents(tensor, contents_of(tensor));
}

}  // namespace pipewright
