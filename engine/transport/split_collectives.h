// These collectives go between a whole tensor and the members' parts of it. They work in place if each part is one
// block of the whole tensor's memory, and through a copy otherwise.
#pragma once

#include "engine/transport/group.h"
#include "tensors/split.h"

namespace pipewright {

struct Arrival {
  at::Tensor tensor;
  Wait wait;

  // Call this once.
  at::Tensor get() const { return wait(), tensor; }
};

inline Share share_of(const Group& group) { return {group.rank(), group.size()}; }

// Every member gets the whole tensor, contiguous and in that dtype.
Arrival start_gather(Group& group, const at::Tensor& part, const Split& split, at::ScalarType dtype);
inline at::Tensor gather(Group& group, const at::Tensor& part, const Split& split) {
  return start_gather(group, part, split, part.scalar_type()).get();
}

// Every member gives a whole tensor, and gets its part of their sum.
Arrival start_reduce_scatter(Group& group, const at::Tensor& term, const Split& split);
// Returns a whole tensor with room behind it, so that even an uneven split of it is scattered in place.
at::Tensor empty_with_room(const Group& group, at::IntArrayRef sizes, const Split& split, at::TensorOptions options);

}  // namespace pipewright
