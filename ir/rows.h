// These functions follow the rows of a batch through a node, by the operator's axes and its movement.
#pragma once

#include <absl/functional/function_ref.h>

#include <span>

#include "ir/axes.h"

namespace pipewright {

// A Spread says how a value for a whole batch follows from the same value for each part of the batch.
struct Spread {
  enum class Kind : uint8_t {
    kSame,     // The value does not depend on the rows.
    kRows,     // Each element depends on one row.
    kReduced,  // The parts' values are combined.
    kMixed,    // Only the whole batch gives the value.
  };
  enum class Order : uint8_t {
    kEven,      // Every row has as many elements, and the rows are in order.
    kSelected,  // The rows are in order, and their contents decide how many elements each has.
    kRouted,    // The contents also decide the order, as when tokens are sent to experts.
  };
  // The axis is lost if no rule could tell which one holds the rows.
  static constexpr int kLost = -1;

  Kind kind = Kind::kSame;
  // A reduced value keeps the axis and the order of what was reduced.
  int axis = kLost;
  Order order = Order::kEven;
  // The axis runs through all the rows this many times, as it does once [time, batch] has been flattened.
  int64_t blocks = 1;
  Combiner combiner;
  // The routed rows have been sorted and not yet put back, so they must not meet rows that are in order.
  bool is_sorted = false;

  static Spread rows(int axis, Order order = Order::kEven, int64_t blocks = 1) {
    return axis == kLost ? lost() : Spread{Kind::kRows, axis, order, blocks};
  }
  static Spread sorted(int axis) {
    return axis == kLost ? lost() : Spread{Kind::kRows, axis, Order::kRouted, 1, {}, true};
  }
  static Spread lost() { return {Kind::kRows, kLost, Order::kRouted}; }
  static Spread mixed() { return {Kind::kMixed}; }

  bool is_same() const { return kind == Kind::kSame; }
  bool has_rows() const { return kind == Kind::kRows; }
  bool is_lost() const { return has_rows() && axis == kLost; }
  bool is_even() const { return has_rows() && order == Order::kEven; }
  bool is_reduced() const { return kind == Kind::kReduced; }
  bool is_mixed() const { return kind == Kind::kMixed; }
  // Returns the same rows on another axis.
  Spread on(int64_t other) const {
    return is_sorted ? sorted(static_cast<int>(other)) : rows(static_cast<int>(other), order, blocks);
  }
  // A lost axis is taken to be the first, if that has one element for each of the rows.
  Spread or_leading(const TensorType& type, int64_t row_count) const {
    return is_lost() && !type.sizes.empty() && type.sizes[0] == row_count ? rows(0) : *this;
  }
  void add_to(Digest& digest) const {
    digest.add(kind).add(axis).add(order).add(blocks).add(combiner.kind).add(is_sorted);
  }
};

// A RowQuery holds a node that has an operator, in a batch of `rows` rows. An input that is reduced counts as the same
// for all rows.
struct RowQuery {
  const Graph& graph;
  const Node& node;
  std::span<const Spread> inputs;
  int64_t rows;
  // This gives the contents of an input, or an undefined tensor unless it is known and not random.
  absl::FunctionRef<at::Tensor(int input)> contents;

  const TensorType& input_type(int input) const { return graph.type(node.inputs[input]); }
};

struct RowAnswer {
  absl::InlinedVector<Spread, 2> outputs;
  // This is set if the node may treat a row by its place in the batch, which only a batch of another size can show.
  bool is_doubtful = false;
  // This is set if the operator has no rule, and was taken to keep the rows apart because its result has room for them.
  bool is_assumed = false;
};

RowAnswer follow_rows(const RowQuery& query);

// Returns the weight of a node's result in a mean over parts, if it does not count labels. Where every row has as many
// terms, that is the number of rows.
double terms_reduced(const Graph& graph, const Node& node, const Spread& result, int64_t rows);

}  // namespace pipewright
