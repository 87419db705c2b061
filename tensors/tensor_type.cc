#include "tensors/tensor_type.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <c10/core/Contiguity.h>

namespace pipewright {

TensorType TensorType::of(const at::Tensor& tensor) {
  TensorType type{.dtype = tensor.scalar_type(), .requires_grad = tensor.requires_grad()};
  type.sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
  if (tensor.layout() == at::kStrided) {
    type.offset = tensor.storage_offset();
    type.strides.assign(tensor.strides().begin(), tensor.strides().end());
  }
  return type;
}

at::Tensor TensorType::empty(at::Device device) const { return at::empty(sizes, at::dtype(dtype).device(device)); }

bool TensorType::dense() const {
  return strides.size() == sizes.size() && c10::_compute_non_overlapping_and_dense<int64_t>(sizes, strides);
}

bool TensorType::same_view(const TensorType& other) const {
  return dtype == other.dtype && offset == other.offset && sizes == other.sizes && strides == other.strides;
}

void TensorType::add_to(Digest& digest) const {
  digest.add(2 * static_cast<int>(dtype) + requires_grad).add_all(sizes).add_all(strides);
}

std::string TensorType::to_string() const {
  return absl::StrCat(c10::toString(dtype), "[", absl::StrJoin(sizes, ", "), "]");
}

at::Tensor without_repeats(const at::Tensor& tensor) {
  at::Tensor result = tensor;
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) {
    if (tensor.stride(axis) == 0 && tensor.size(axis) > 1) result = result.narrow(axis, 0, 1);
  }
  return result;
}

}  // namespace pipewright
