#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace pipewright {

class Slice;

namespace detail {
// Returns the number of rows in a batch, which it learns by calling the batch's `hook` with a slice that only takes
// notes.
int64_t count_rows_by(const std::function<void(const Slice&)>& hook);

// Cuts says what a hook did with a slice.
struct Cuts {
  // These are the tensors that the slice gave, each with the axis of its rows.
  std::vector<std::pair<at::Tensor, int64_t>> tensors;
  // This is set if the hook also cut a member by itself, with rows() or range().
  bool has_ranges = false;
};
// Calls `hook` with `part`. If `twice` is set, each tensor gets the part's rows and then the same rows again.
Cuts cut_by(const std::function<void(const Slice&)>& hook, Slice part, bool twice);
}  // namespace detail

// A Slice picks the rows of part `index` out of `count`. Parts differ by at most one row, and larger ones come first.
//
// A batch type's `slice` hook applies it to each member that has rows. The hook must be pure: the engine also calls it
// to learn the batch size, and reports members that disagree about it.
class Slice {
 public:
  Slice(int index, int count);

  int index() const { return index_; }
  int count() const { return count_; }

  // Returns a copy of this part's rows along `axis`, with every axis kept. An undefined tensor stays undefined.
  at::Tensor operator()(const at::Tensor& tensor, int64_t axis = 0) const;

  template <class T>
  std::vector<T> rows(const std::vector<T>& one_per_row) const {
    const auto [begin, end] = range(static_cast<int64_t>(one_per_row.size()));
    return std::vector<T>(one_per_row.begin() + begin, one_per_row.begin() + end);
  }

  // Returns this part's rows as [begin, end), for packed or ragged data.
  std::pair<int64_t, int64_t> range(int64_t batch_size) const;

 private:
  friend int64_t detail::count_rows_by(const std::function<void(const Slice&)>& hook);
  friend detail::Cuts detail::cut_by(const std::function<void(const Slice&)>& hook, Slice part, bool twice);
  struct Notes;

  int index_;
  int count_;
  Notes* notes_ = nullptr;
  detail::Cuts* cuts_ = nullptr;
  bool twice_ = false;
};

}  // namespace pipewright
