#include "tensors/split.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <numeric>

namespace pipewright {

int64_t Split::size() const { return std::accumulate(segments.begin(), segments.end(), int64_t{0}); }

int64_t Split::size_of(Share share) const {
  int64_t sum = 0;
  for (const Range range : ranges_of(share)) sum += range.length;
  return sum;
}

absl::InlinedVector<Split::Range, 3> Split::ranges_of(Share share) const {
  absl::InlinedVector<Range, 3> ranges;
  for (int64_t start = 0; const int64_t segment : segments) {
    const int64_t longest = at::divup(segment, share.count);
    const int64_t begin = std::min(share.index * longest, segment);
    ranges.push_back({start + begin, std::min(longest, segment - begin)});
    start += segment;
  }
  return ranges;
}

at::DimVector Split::with_length(at::IntArrayRef sizes, int64_t length) const {
  at::DimVector changed(sizes);
  changed[axis] = length;
  return changed;
}

TensorType Split::type_of(TensorType whole, Share share) const {
  whole.sizes[axis] = size_of(share);
  whole.strides = c10::contiguous_strides(whole.sizes);
  whole.offset = 0;
  return whole;
}

at::Tensor Split::cut(const at::Tensor& whole, Share share) const {
  at::Tensor part = at::empty(with_length(whole.sizes(), size_of(share)), whole.options());
  copy_out(part, whole, share);
  return part;
}

void Split::copy_out(const at::Tensor& part, const at::Tensor& whole, Share share) const {
  for (int64_t done = 0; const auto [begin, length] : ranges_of(share))
    part.narrow(axis, std::exchange(done, done + length), length).copy_(whole.narrow(axis, begin, length));
}

void Split::copy_in(const at::Tensor& whole, const at::Tensor& part, Share share) const {
  for (int64_t done = 0; const auto [begin, length] : ranges_of(share))
    whole.narrow(axis, begin, length).copy_(part.narrow(axis, std::exchange(done, done + length), length));
}

}  // namespace pipewright
