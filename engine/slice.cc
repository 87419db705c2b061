#include "pipewright/slice.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <optional>
#include <string>

#include "pipewright/error.h"

namespace pipewright {
namespace {

std::string shape_of(at::IntArrayRef sizes) { return absl::StrCat("shape [", absl::StrJoin(sizes, ", "), "]"); }

}  // namespace

struct Slice::Notes {
  struct Member {
    int64_t rows;
    std::string where;
    at::DimVector sizes;
  };

  void add(const Member& member) {
    if (!first) first = member;
    if (member.rows == first->rows) return;
    std::string remedy = "A member that has no rows should be passed on as it is, without s().";
    for (const auto& [odd, rows] : {std::pair(*first, member.rows), std::pair(member, first->rows)}) {
      const auto* axis = std::ranges::find(odd.sizes, rows);
      if (axis == odd.sizes.end()) continue;
      const auto number = axis - odd.sizes.begin();
      remedy = absl::StrCat("If the batch axis of ", shape_of(odd.sizes), " is ", number, ", slice it with s(tensor, ",
                            number, ").");
    }
    throw Error(absl::StrCat("cannot slice the batch: one member has ", first->rows, " rows ", first->where,
                             " and another has ", member.rows, " ", member.where, ". ", remedy));
  }

  std::optional<Member> first;
};

Slice::Slice(int index, int count) : index_(index), count_(count) {
  if (index < 0 || index >= count) {
    throw Error(absl::StrCat("there is no part ", index, " of ", count, ": a Slice's index runs from 0 to count - 1."));
  }
}

at::Tensor Slice::operator()(const at::Tensor& tensor, int64_t axis) const {
  if (!tensor.defined()) return tensor;
  if (axis < -tensor.dim() || axis >= tensor.dim()) {
    throw Error(absl::StrCat("cannot slice the batch: a member of ", shape_of(tensor.sizes()), " has no axis ", axis,
                             ". A member that has no rows should be passed on as it is, without s()."));
  }
  if (notes_ != nullptr) {
    notes_->add({tensor.size(axis), absl::StrCat("on axis ", axis, " (", shape_of(tensor.sizes()), ")"),
                 at::DimVector(tensor.sizes())});
    return tensor;
  }
  // The slice is a copy, so that the step function can call view() on it and write to it, as with the whole batch.
  const auto [begin, end] = Slice(index_, count_).range(tensor.size(axis));
  at::Tensor part = tensor.layout() != at::kStrided ? tensor.index_select(axis, at::arange(begin, end))
                                                    : tensor.narrow(axis, begin, end - begin).clone();
  if (twice_) part = at::cat({part, part}, axis);
  if (cuts_ != nullptr) cuts_->tensors.emplace_back(part, c10::maybe_wrap_dim(axis, tensor.dim()));
  return part;
}

std::pair<int64_t, int64_t> Slice::range(int64_t batch_size) const {
  if (batch_size < 0)
    throw Error(absl::StrCat("cannot slice the batch: Slice::range was given ", batch_size, " rows."));
  if (notes_ != nullptr) notes_->add({batch_size, "(given to rows() or range())", {}});
  if (cuts_ != nullptr) cuts_->has_ranges = true;
  const auto start = [&](int64_t part) { return part * (batch_size / count_) + std::min(part, batch_size % count_); };
  return {start(index_), start(index_ + 1)};
}

detail::Cuts detail::cut_by(const std::function<void(const Slice&)>& hook, Slice part, bool twice) {
  Cuts cuts;
  part.cuts_ = &cuts;
  part.twice_ = twice;
  hook(part);
  return cuts;
}

int64_t detail::count_rows_by(const std::function<void(const Slice&)>& hook) {
  Slice::Notes notes;
  Slice whole(0, 1);
  whole.notes_ = &notes;
  hook(whole);
  if (!notes.first) {
    throw Error(
        "cannot slice the batch: it has no member with rows. Its slice hook must call s(tensor) on a defined tensor, "
        "s.rows(list) or s.range(batch_size). For a replica that has no batch, pass an empty std::optional.");
  }
  return notes.first->rows;
}

}  // namespace pipewright
