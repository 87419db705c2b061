#include "tracer/snapshots.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "pipewright/error.h"
#include "tensors/modes.h"
#include "tensors/tensor_type.h"

namespace pipewright {
namespace {

void add_contents(Digest& digest, const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided) {
    const at::Tensor entries = tensor.to_sparse().coalesce();
    add_contents(digest, entries.indices());
    add_contents(digest, entries.values());
    return;
  }
  at::Tensor block = tensor.is_contiguous() ? tensor : without_repeats(tensor);
  if (block.is_conj() || block.is_neg() || !block.is_non_overlapping_and_dense()) block = block.clone();
  digest.add(std::string_view(static_cast<const char*>(block.const_data_ptr()), block.nbytes()));
}

}  // namespace

at::Tensor copy_of(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_contiguous()) return tensor.clone();
  return without_repeats(tensor).clone().expand(tensor.sizes()).tensor_data();
}

Snapshots::Snapshot Snapshots::take(const at::Tensor& tensor) {
  if (tensor.is_meta() || tensor.is_quantized() || tensor.is_nested()) {
    throw Error(absl::StrCat("a ", tensor.toString(), " tensor on ", tensor.device().str(),
                             " meets an activation. Use plain or sparse tensors, on the CPU or a GPU."));
  }
  const ModeGuard plain(false);
  if (!tensor.is_cpu()) return take(tensor.cpu());
  const bool is_number = tensor.unsafeGetTensorImpl()->is_wrapped_number();
  Digest digest;
  TensorType::of(tensor).add_to(digest);
  add_contents(digest.add(is_number), tensor);

  at::Tensor& copy = by_digest_[digest.value()];
  if (!copy.defined()) {
    copy = copy_of(tensor);
    if (is_number) copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return {copy, digest.value()};
}

}  // namespace pipewright
