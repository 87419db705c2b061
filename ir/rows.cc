#include "ir/rows.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <limits>

#include "ir/indexed_rows.h"
#include "ir/operators.h"

namespace pipewright {
namespace {

using Order = Spread::Order;

int64_t elements_before(const TensorType& type, int64_t axis) {
  return c10::multiply_integers(type.sizes.begin(), type.sizes.begin() + axis);
}

// Counting through the elements, the row is one digit. This finds the axis of `to` that holds that digit.
Spread reshaped(const TensorType& from, const Spread& spread, const TensorType& to, int64_t rows) {
  if (spread.is_lost() || to.sizes.empty()) return Spread::lost();
  const int64_t before = elements_before(from, spread.axis) * spread.blocks;
  const int64_t digit = spread.is_even() ? rows : 1;
  if (spread.axis == 0 && before == 1 && to.sizes[0] % digit == 0) return spread.on(0);
  if (from.numel() == 0) return Spread::lost();

  absl::InlinedVector<Spread, 2> fitting;
  for (int axis = 0; axis < std::ssize(to.sizes); ++axis) {
    const int64_t blocks = before / elements_before(to, axis);
    if (before % elements_before(to, axis) != 0 || to.sizes[axis] % (blocks * digit) != 0) continue;
    fitting.push_back(Spread::rows(axis, spread.is_even() || blocks == 1 ? spread.order : Order::kRouted, blocks));
  }
  // A digit that has one value fits on either side of the boundary between two axes.
  if (fitting.size() == 1) return fitting.front();
  return digit > 1 ? Spread::mixed() : Spread::lost();
}

// Finds the rows in another view of the same memory, by the distance from one row to the next.
Spread by_strides(const TensorType& from, const Spread& spread, const TensorType& to, int64_t rows) {
  if (!spread.is_even() || rows == 1 || from.numel() == 0) return Spread::lost();
  const int64_t distance = from.strides[spread.axis] * (from.sizes[spread.axis] / (spread.blocks * rows));
  for (int axis = 0; axis < std::ssize(to.sizes) && distance > 0; ++axis) {
    if (to.strides[axis] == 0 || distance % to.strides[axis] != 0) continue;
    const int64_t block = distance / to.strides[axis] * rows;
    if (to.sizes[axis] % block == 0) return Spread::rows(axis, Order::kEven, to.sizes[axis] / block);
  }
  return distance > 0 ? Spread::mixed() : Spread::lost();
}

class Follower {
 public:
  explicit Follower(const RowQuery& query) : query_(query), node_(query.node), rows_(query.rows) {}

  RowAnswer follow() && {
    const bool is_mixed = std::ranges::any_of(query_.inputs, &Spread::is_mixed);
    const auto lead = std::ranges::find_if(query_.inputs, &Spread::has_rows);
    lead_ = static_cast<int>(lead - query_.inputs.begin());
    if (!is_mixed && lead != query_.inputs.end()) axes_ = axes_of(query_.graph, node_);
    for (const ValueId output : node_.outputs) {
      answer_.outputs.push_back(is_mixed                                            ? Spread::mixed()
                                : lead == query_.inputs.end() || output == kNoValue ? Spread()
                                                                                    : follow(output));
    }
    return std::move(answer_);
  }

 private:
  const Spread& lead() const { return query_.inputs[lead_]; }
  const TensorType& lead_type() const { return query_.input_type(lead_); }

  Spread follow(ValueId output) {
    const TensorType& result = query_.graph.type(output);
    const bool is_first = output == node_.result();
    // Batch norm is documented to keep to its microbatch. Its running statistics belong to no row.
    if (node_.is("batch_norm") || node_.is("instance_norm")) return is_first ? lead() : Spread();
    if (const Node::Write* write = node_.write_through_view()) return written(*write, result);
    if (node_.op->role == OperatorInfo::Role::kAsStrided) return by_strides(lead_type(), lead(), result, rows_);

    const Spread along = axes_ ? by_axes(result, is_first) : Spread::mixed();
    switch (node_.op->definition->movement) {
      case Movement::kNone:
        // With one row, `squeeze` drops an axis that it would keep otherwise.
        if (along.is_mixed() && node_.is("squeeze")) return Spread::lost();
        return axes_ ? along : assumed(result, is_first);
      case Movement::kReshape:
        return reshaped(lead_type(), lead(), result, rows_);
      case Movement::kCut:
        return along.is_mixed() ? cut(result) : along;
      case Movement::kJoin:
        return along.is_mixed() ? joined(result) : along;
      case Movement::kTile:
        return tiled(result);
      case Movement::kRepeatEach:
        if (!along.is_mixed()) return along;
        if (result.sizes.size() != lead_type().sizes.size()) return reshaped(lead_type(), lead(), result, rows_);
        return node_.inputs.size() == 1 ? lead() : Spread::rows(lead().axis, Order::kRouted);
      case Movement::kSelect:
        return node_.arguments.size() == 1 || !axes_ ? selected() : along;
      case Movement::kSort:
        // Sorting by an integer, such as an expert or a length, only groups the rows. Their ranks by a score mix them.
        return along.is_mixed() && !at::isFloatingType(lead_type().dtype) ? Spread::sorted(lead().axis) : along;
      case Movement::kIndex:
        return doubt_masks(follow_index(query_));
      case Movement::kPut:
        return doubt_masks(follow_put(query_));
      case Movement::kGather:
      case Movement::kScatter:
        return follow_elementwise_index(query_, node_.op->definition->movement == Movement::kScatter);
      case Movement::kPack:
        break;
    }
    return Spread::lost();
  }

  Spread by_axes(const TensorType& result, bool is_first) {
    std::optional<int> label;
    Spread common = Spread::lost();
    for (const Order order : {Order::kEven, Order::kSelected, Order::kRouted}) {
      for (int i = 0; i < std::ssize(query_.inputs); ++i) {
        const Spread& input = query_.inputs[i];
        if (!input.has_rows() || input.is_lost() || input.order != order || axes_->packed == i) continue;
        const int own = axes_->inputs[i][input.axis];
        const bool differs =
            label && (*label != own || (input.is_even() && input.blocks != common.blocks && rows_ > 1));
        if (own == Axes::kWhole || (differs && order != Order::kRouted)) return Spread::mixed();
        if (input.is_sorted && common.is_even()) return Spread::mixed();
        if (!label) std::tie(label, common) = std::pair(own, input);
      }
    }
    const Axes::Labels& labels = is_first || !axes_->later_results ? axes_->result : *axes_->later_results;
    if (!label) {
      // Wherever the rows are, they are reduced if every axis is.
      const Axes::Labels& own = axes_->inputs[lead_];
      const bool keeps_none = !own.empty() && std::ranges::all_of(labels, [](int l) { return l == Axes::kWhole; });
      if (!keeps_none || (std::ranges::count(own, Axes::kWhole) == std::ssize(own) && !labels.empty())) return common;
      return std::ranges::count(own, Axes::kWhole) == std::ssize(own) ? Spread::mixed() : reduced(common);
    }
    doubt_constants_along(*label, common);
    const auto* place = std::ranges::find(labels, *label);
    if (place == labels.end()) return reduced(common);
    return labels.size() == result.sizes.size() ? common.on(place - labels.begin()) : Spread::lost();
  }

  Spread reduced(Spread spread) const {
    if (axes_->addend && *axes_->addend < std::ssize(node_.inputs)) return Spread::mixed();
    spread.kind = Spread::Kind::kReduced;
    spread.combiner = axes_->combiner;
    // Labels may be ignored, so the rows need not have as many terms.
    if (node_.op->counts_labels() && spread.order == Order::kEven) spread.order = Order::kSelected;
    return spread;
  }

  // A constant that differs from row to row may be right for any batch, or may hold the values of other rows.
  void doubt_constants_along(int label, const Spread& common) {
    for (int i = 0; common.is_even() && rows_ > 1 && i < std::ssize(query_.inputs); ++i) {
      const auto* place = std::ranges::find(axes_->inputs[i], label);
      if (!query_.inputs[i].is_same() || place == axes_->inputs[i].end()) continue;
      const at::Tensor constant = query_.contents(i);
      const int64_t axis = place - axes_->inputs[i].begin();
      if (!constant.defined() || constant.layout() != at::kStrided || constant.stride(axis) == 0 ||
          constant.numel() == 0 || constant.size(axis) % (common.blocks * rows_) != 0) {
        continue;
      }
      const at::Tensor by_row = constant.unflatten(axis, {common.blocks, rows_, -1});
      answer_.is_doubtful |= !at::equal(by_row, by_row.narrow(axis + 1, 0, 1).expand_as(by_row));
    }
  }

  Spread doubt_masks(const Spread& result) {
    for (int i = 1; !result.is_even() && i < std::ssize(query_.inputs); ++i)
      answer_.is_doubtful |= query_.inputs[i].is_same() && query_.input_type(i).dtype == at::kBool;
    return result;
  }

  Spread written(const Node::Write& write, const TensorType& memory) const {
    const Spread& before = query_.inputs[write.input];
    if (before.has_rows()) return by_strides(memory, before, *write.view, rows_).is_mixed() ? Spread::mixed() : before;
    const int64_t axis = lead().axis + std::ssize(write.view->sizes) - std::ssize(lead_type().sizes);
    if (lead().is_lost() || axis < 0 || write.view->sizes[axis] != lead_type().sizes[lead().axis])
      return Spread::lost();
    return by_strides(*write.view, lead().on(axis), memory, rows_);
  }

  // This and the next are for the axis that holds the rows.
  Spread cut(const TensorType& result) {
    if (lead().is_lost() || lead().order == Order::kRouted) return lead();
    const int64_t all = lead_type().sizes[lead().axis];
    const int64_t kept = result.sizes[lead().axis];
    if (kept == all) {
      // A range that has an end may not hold all the rows of a larger batch.
      const OperatorView op{query_.graph, node_};
      const c10::IValue* end = op.argument_named("end");
      answer_.is_doubtful |= end == nullptr || op.argument_named("step")->toInt() != 1 ||
                             (end->isInt() && end->toInt() < std::numeric_limits<int32_t>::max());
      return lead();
    }
    const int64_t block = all / lead().blocks;
    if (!lead().is_even() || kept == 0 || kept % block != 0) return Spread::mixed();
    return Spread::rows(lead().axis, Order::kEven, kept / block);
  }

  Spread joined(const TensorType& result) const {
    if (lead().is_lost() || lead_type().sizes.size() != result.sizes.size()) return Spread::lost();
    const int64_t block = lead_type().sizes[lead().axis] / lead().blocks;
    bool is_even = lead().is_even() && block > 0;
    for (int i = 0; i < std::ssize(query_.inputs); ++i) {
      const Spread& input = query_.inputs[i];
      if (query_.input_type(i).numel() == 0 || input.is_lost()) continue;
      const int64_t size = query_.input_type(i).sizes[lead().axis];
      if (input.has_rows() ? input.axis != lead().axis : lead().is_even() && size != block) return Spread::mixed();
      is_even &= !input.has_rows() || (input.is_even() && size == block * input.blocks);
    }
    return is_even ? Spread::rows(lead().axis, Order::kEven, result.sizes[lead().axis] / block)
                   : Spread::rows(lead().axis, Order::kRouted);
  }

  Spread tiled(const TensorType& result) const {
    if (lead().is_lost() || result.numel() == 0) return Spread::lost();
    const auto axis = static_cast<int>(lead().axis + result.sizes.size() - lead_type().sizes.size());
    const int64_t copies = result.sizes[axis] / lead_type().sizes[lead().axis];
    return Spread::rows(axis, lead().is_even() || copies == 1 ? lead().order : Order::kRouted, lead().blocks * copies);
  }

  Spread selected() const {
    const bool stays_in_order = lead().axis == 0 && lead().blocks == 1 && lead().order != Order::kRouted;
    return Spread::rows(0, stays_in_order ? Order::kSelected : Order::kRouted);
  }

  // Operators without a rule, such as pooling and resampling, mostly work on a batch of items along the leading axes.
  Spread assumed(const TensorType& result, bool is_first) {
    const int axis = lead().axis;
    const bool is_number = result.sizes.empty() && !lead_type().sizes.empty();
    if (!lead().is_even()) {
      const bool stays =
          !lead().is_lost() && axis < std::ssize(result.sizes) && result.sizes[axis] == lead_type().sizes[axis];
      return stays ? lead() : is_number && is_first ? Spread::mixed() : Spread::lost();
    }
    const bool has_room = axis < std::ssize(result.sizes) && result.sizes[axis] % (lead().blocks * rows_) == 0 &&
                          elements_before(result, axis) == elements_before(lead_type(), axis) &&
                          !node_.op->handle.hasTag(at::Tag::dynamic_output_shape);
    if (!has_room) return is_first || !answer_.is_assumed ? Spread::mixed() : Spread::lost();
    answer_.is_assumed = true;
    return lead();
  }

  const RowQuery& query_;
  const Node& node_;
  int64_t rows_;
  int lead_ = 0;  // This is the first input that has rows.
  std::optional<Axes> axes_;
  RowAnswer answer_;
};

}  // namespace

RowAnswer follow_rows(const RowQuery& query) { return Follower(query).follow(); }

double terms_reduced(const Graph& graph, const Node& node, const Spread& result, int64_t rows) {
  if (result.order == Order::kEven) return static_cast<double>(rows);
  int64_t elements = 0;
  for (const ValueId input : node.inputs) elements = std::max(elements, graph.type(input).numel());
  const int64_t results = std::max<int64_t>(graph.type(node.result()).numel(), 1);
  return graph.type(node.inputs[0]).numel() == 0 ? 0 : static_cast<double>(elements) / static_cast<double>(results);
}

}  // namespace pipewright
