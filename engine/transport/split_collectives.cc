#include "engine/transport/split_collectives.h"

#include <ATen/ATen.h>

#include "engine/transport/collectives.h"

namespace pipewright {
namespace {

// A collective takes one slot for each member, and all slots are as long as the longest part.
at::DimVector sizes_of_slots(const Group& group, at::IntArrayRef sizes, const Split& split) {
  at::DimVector slots = split.with_length(sizes, split.size_of({0, group.size()}));
  slots.insert(slots.begin(), group.size());
  return slots;
}

bool has_blocks(at::IntArrayRef sizes, const Split& split) {
  return split.segments.size() == 1 && c10::multiply_integers(sizes.slice(0, split.axis)) == 1;
}

at::Tensor seen_as(const at::Tensor& tensor, at::IntArrayRef sizes) {
  return tensor.as_strided(sizes, c10::contiguous_strides(sizes));
}

}  // namespace

Arrival start_gather(Group& group, const at::Tensor& part, const Split& split, at::ScalarType dtype) {
  const at::Tensor slots = at::empty(sizes_of_slots(group, part.sizes(), split), part.options().dtype(dtype));
  slots[group.rank()].narrow(split.axis, 0, part.size(split.axis)).copy_(part.detach());
  Wait wait = group.all_gather(slots, slots[group.rank()]);
  const at::DimVector sizes = split.with_length(part.sizes(), split.size());
  if (has_blocks(sizes, split)) return {seen_as(slots, sizes).tensor_data(), std::move(wait)};

  const at::Tensor whole = at::empty(sizes, slots.options());
  return {whole, [=, count = group.size()] {
            wait();
            for (int member = 0; member < count; ++member) split.copy_in(whole, slots[member], {member, count});
          }};
}

Arrival start_reduce_scatter(Group& group, const at::Tensor& term, const Split& split) {
  const at::DimVector sizes = sizes_of_slots(group, term.sizes(), split);
  const int64_t end = (term.storage_offset() + c10::multiply_integers(sizes)) * term.element_size();
  at::Tensor slots;
  if (has_blocks(term.sizes(), split) && term.is_contiguous() && std::cmp_less_equal(end, term.storage().nbytes())) {
    slots = for_sending(seen_as(term, sizes));
  } else {
    slots = at::empty(sizes, term.options());
    for (int member = 0; member < group.size(); ++member) split.copy_out(slots[member], term, {member, group.size()});
  }
  const at::Tensor sum = at::empty(slots[0].sizes(), slots.options());
  return {sum.narrow(split.axis, 0, split.size_of(share_of(group))).tensor_data(), group.reduce_scatter(sum, slots)};
}

at::Tensor empty_with_room(const Group& group, at::IntArrayRef sizes, const Split& split, at::TensorOptions options) {
  return seen_as(at::empty(sizes_of_slots(group, sizes, split), options), sizes).tensor_data();
}

}  // namespace pipewright
