#pragma once

#include <ATen/core/Tensor.h>
#include <absl/container/inlined_vector.h>

#include <string>

#include "tensors/digest.h"

namespace pipewright {

using Tensors = absl::InlinedVector<at::Tensor, 4>;

// A TensorType describes everything about a tensor except its contents.
struct TensorType {
  at::ScalarType dtype = at::ScalarType::Undefined;
  bool requires_grad = false;
  int64_t offset = 0;
  at::DimVector sizes;
  at::DimVector strides;

  static TensorType of(const at::Tensor& tensor);

  // Returns an uninitialized contiguous tensor of this shape and dtype.
  at::Tensor empty(at::Device device = at::kCPU) const;

  int64_t numel() const { return c10::multiply_integers(sizes); }
  int64_t bytes() const { return numel() * static_cast<int64_t>(c10::elementSize(dtype)); }
  // Returns whether the elements fill a block of memory, in any order of axes, without gaps or overlap.
  bool dense() const;
  // Returns whether both types address the same elements of a storage in the same way.
  bool same_view(const TensorType& other) const;

  void add_to(Digest& digest) const;
  std::string to_string() const;  // "Float[8, 80]"
};

inline bool is_16_bit(at::ScalarType dtype) { return dtype == at::kBFloat16 || dtype == at::kHalf; }
// Returns the dtype in which sums of that dtype are kept.
inline at::ScalarType widened(at::ScalarType dtype) { return is_16_bit(dtype) ? at::kFloat : dtype; }

// Returns `tensor` without the repeats that `expand` made: every axis of stride 0 has one element.
at::Tensor without_repeats(const at::Tensor& tensor);

}  // namespace pipewright
