// A Split says how the ranks of a group divide a tensor along one axis.
//
// The axis consists of segments, and each rank has one piece of every segment, laid end to end. Most tensors have one
// segment. A packed weight of queries, keys and values has three, so two ranks hold it as 0011|0011|0011. All pieces of
// a segment are equally long but the last ones, which are shorter if the ranks do not divide it.
#pragma once

#include "tensors/tensor_type.h"

namespace pipewright {

// A Share names one rank of a group.
struct Share {
  int index = 0;
  int count = 1;
};

struct Split {
  struct Range {
    int64_t begin;
    int64_t length;
  };

  int axis = 0;
  absl::InlinedVector<int64_t, 3> segments;

  int64_t size() const;
  int64_t size_of(Share share) const;
  absl::InlinedVector<Range, 3> ranges_of(Share share) const;
  Split along(int other_axis) const { return {other_axis, segments}; }

  // These give a rank's part of a whole tensor. It is contiguous, and has memory of its own.
  TensorType type_of(TensorType whole, Share share) const;
  at::Tensor cut(const at::Tensor& whole, Share share) const;
  // These copy between a whole tensor and the start of `part` along the axis.
  void copy_out(const at::Tensor& part, const at::Tensor& whole, Share share) const;
  void copy_in(const at::Tensor& whole, const at::Tensor& part, Share share) const;

  // Returns the sizes of a part with this length in place of its own.
  at::DimVector with_length(at::IntArrayRef sizes, int64_t length) const;

  bool operator==(const Split&) const = default;
};

}  // namespace pipewright
