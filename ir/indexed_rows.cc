#include "ir/indexed_rows.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "ir/operators.h"

namespace pipewright {
namespace {

using Order = Spread::Order;

// An Index is one index tensor, with the axes of the first input that it covers.
struct Index {
  int input;
  int64_t first_axis;
  int64_t axes;
  bool is_mask;

  bool covers(int64_t axis) const { return axis >= first_axis && axis < first_axis + axes; }
};

// The indices are broadcast to `rank` axes, which stand in the result from `place` on.
struct Indexing {
  absl::InlinedVector<Index, 2> indices;
  int64_t rank = 0;
  int64_t place = 0;
};

int64_t named_axis(const RowQuery& query) {
  const c10::IValue& axis = *OperatorView{query.graph, query.node}.argument_named("dim");
  return c10::maybe_wrap_dim(axis.isInt() ? axis.toInt() : 0, std::ssize(query.input_type(0).sizes));
}

// The arguments are (input, axis, index, ...), (input, list of indices, ...) or (input, mask, ...).
Indexing indexing_of(const RowQuery& query) {
  const Node& node = query.node;
  if (node.arguments[1].isInt()) return {{{1, named_axis(query), 1, false}}, 1, named_axis(query)};
  Indexing indexing;
  bool is_adjacent = true;
  int64_t shift = 0;  // Masks cover this many more axes than they have places in the list.
  for (int input = 1; input < std::ssize(node.slots) && node.slots[input].argument == 1; ++input) {
    const TensorType& type = query.input_type(input);
    const bool is_mask = type.dtype == at::kBool || type.dtype == at::kByte;
    const Index index{input, std::max(node.slots[input].element, 0) + shift, is_mask ? std::ssize(type.sizes) : 1,
                      is_mask};
    is_adjacent &= indexing.indices.empty() || indexing.indices.back().covers(index.first_axis - 1);
    shift += index.axes - 1;
    indexing.rank = std::max(indexing.rank, is_mask ? 1 : std::ssize(type.sizes));
    indexing.indices.push_back(index);
  }
  indexing.place = is_adjacent ? indexing.indices.front().first_axis : 0;
  return indexing;
}

// Returns the axis of a constant index along which it lists every row in order, as arange(rows) does.
std::optional<int64_t> axis_in_order(const RowQuery& query, int input, int64_t elements_per_row) {
  const at::Tensor index = query.contents(input);
  if (!index.defined() || index.dim() == 0 || index.numel() % query.rows != 0 || elements_per_row == 0)
    return std::nullopt;
  const at::Tensor rows = index.reshape({query.rows, index.numel() / query.rows}).floor_divide(elements_per_row);
  if (!rows.eq(at::arange(query.rows).unsqueeze(1)).all().item<bool>()) return std::nullopt;
  const at::IntArrayRef sizes = index.sizes();
  const auto* first_long = std::ranges::find_if(sizes, [](int64_t size) { return size > 1; });
  return query.rows == 1 ? 0 : first_long - index.sizes().begin();
}

Spread selected_by(const Spread& rows, bool is_leading, int64_t axis) {
  const bool stays_in_order = is_leading && rows.blocks == 1 && rows.order != Order::kRouted;
  return Spread::rows(static_cast<int>(axis), stays_in_order ? Order::kSelected : Order::kRouted);
}

// Returns where an axis of an index tensor stands in the result.
int64_t place_of(const RowQuery& query, const Indexing& indexing, const Index& index, int64_t axis) {
  const int64_t axes = index.is_mask ? 1 : std::ssize(query.input_type(index.input).sizes);
  return indexing.place + indexing.rank - axes + axis;
}

// Returns the spread that the result has from an index that has rows.
Spread spread_from(const RowQuery& query, const Indexing& indexing, const Index& index) {
  const Spread& own = query.inputs[index.input];
  if (index.is_mask) return selected_by(own, own.axis == 0, place_of(query, indexing, index, 0));
  if (!own.is_lost()) return own.on(place_of(query, indexing, index, own.axis));
  const bool is_list = query.input_type(index.input).sizes.size() == 1;
  return is_list ? Spread::rows(static_cast<int>(place_of(query, indexing, index, 0)), Order::kRouted) : own;
}

// Returns the result's spread where `index` picks along the axis that holds the rows of the first input.
Spread picked_rows(const RowQuery& query, const Indexing& indexing, const Index& index) {
  const Spread& self = query.inputs[0];
  if (index.is_mask) return selected_by(self, self.axis == index.first_axis, place_of(query, indexing, index, 0));
  if (query.inputs[index.input].has_rows()) {
    const Spread picked = spread_from(query, indexing, index);
    // Picking from sorted rows is taken to put them back.
    return picked.is_even() || (picked.is_sorted && !self.is_even()) ? Spread::rows(picked.axis, Order::kRouted)
                                                                     : picked;
  }
  if (!self.is_even()) return Spread::lost();
  const std::optional<int64_t> axis =
      self.blocks == 1 ? axis_in_order(query, index.input, query.input_type(0).sizes[self.axis] / query.rows)
                       : std::nullopt;
  return axis ? self.on(place_of(query, indexing, index, *axis)) : Spread::mixed();
}

const Index* index_over_rows(const RowQuery& query, const Indexing& indexing) {
  const auto* found =
      std::ranges::find_if(indexing.indices, [&](const Index& index) { return index.covers(query.inputs[0].axis); });
  return query.inputs[0].has_rows() && found != indexing.indices.end() ? found : nullptr;
}

}  // namespace

Spread follow_index(const RowQuery& query) {
  const Indexing indexing = indexing_of(query);
  if (const Index* index = index_over_rows(query, indexing)) return picked_rows(query, indexing, *index);

  const Spread& self = query.inputs[0];
  const auto* with_rows =
      std::ranges::find_if(indexing.indices, [&](const Index& index) { return query.inputs[index.input].has_rows(); });
  const Spread looked_up =
      with_rows == indexing.indices.end() ? Spread::lost() : spread_from(query, indexing, *with_rows);
  if (!self.has_rows() || self.is_lost()) return looked_up;
  if (looked_up.is_even() && self.is_even()) return Spread::mixed();
  int64_t axis = self.axis;
  for (const Index& index : indexing.indices) axis -= index.first_axis < self.axis ? index.axes : 0;
  return self.on(axis < indexing.place ? axis : axis + indexing.rank);
}

Spread follow_put(const RowQuery& query) {
  const Indexing indexing = indexing_of(query);
  const Spread& self = query.inputs[0];
  if (const Index* index = index_over_rows(query, indexing))
    return picked_rows(query, indexing, *index).is_mixed() ? Spread::mixed() : self;
  if (self.has_rows()) return self;

  for (const Index& index : indexing.indices) {
    const Spread& own = query.inputs[index.input];
    if (index.is_mask && own.has_rows() && !own.is_lost()) return own.on(index.first_axis + own.axis);
    if (index.is_mask || own.has_rows() || query.input_type(0).sizes[index.first_axis] != query.rows) continue;
    if (axis_in_order(query, index.input, 1)) return Spread::rows(static_cast<int>(index.first_axis));
  }
  // The rows go either back to their places or into a table of sums, and one graph cannot tell which.
  return Spread::lost();
}

// The arguments are (input, axis, index, ...) or (input, index, axis). Every other axis is the same in all of them.
Spread follow_elementwise_index(const RowQuery& query, bool writes) {
  const int64_t axis = named_axis(query);
  const Spread& self = query.inputs[0];
  if (self.has_rows() && self.axis == axis) {
    if (!query.inputs[1].has_rows()) return self.is_even() ? Spread::mixed() : self;
    return writes ? self : Spread::rows(self.axis, Order::kRouted);
  }
  for (const Spread& input : query.inputs) {
    if (input.has_rows() && !input.is_lost() && !(writes && input.axis == axis)) return input;
  }
  return Spread::lost();
}

}  // namespace pipewright
