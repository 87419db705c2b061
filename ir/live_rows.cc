#include "ir/live_rows.h"

#include <ATen/ATen.h>
#include <ATen/Parallel.h>

#include <bit>

#include "ir/domains.h"
#include "ir/needs.h"
#include "ir/operators.h"

namespace pipewright {
namespace {

// The rows of a value have these leading sizes. A rank has all of them, or a part.
struct Rows {
  at::DimVector leading;
  std::optional<Split> split;

  bool operator==(const Rows&) const = default;
};

at::Tensor flags_of(const Need& need, const Rows& rows, Share share) {
  const at::Tensor flags = need.any(-1).expand(rows.leading);
  return (rows.split ? rows.split->cut(flags, share) : flags.contiguous()).flatten();
}

bool is_worth_skipping(int64_t computed, int64_t all, double least_share) {
  return static_cast<double>(all - computed) >= least_share * static_cast<double>(all);
}

at::Tensor flags_to_pass(const at::Tensor& is_live, double least_share) {
  return is_worth_skipping(is_live.sum().item<int64_t>(), is_live.numel(), least_share) ? is_live : at::Tensor();
}

at::Tensor rows_to_compute(const at::Tensor& is_live, double least_share) {
  const auto live = is_live.sum().item<int64_t>();
  const auto granule = std::max<int64_t>(static_cast<int64_t>(std::bit_floor<uint64_t>(is_live.numel())) / 64, 1);
  const int64_t count = at::divup(std::max<int64_t>(live, 1), granule) * granule;
  if (!is_worth_skipping(count, is_live.numel(), least_share)) return {};
  return (is_live | is_live.logical_not().cumsum(0).le(count - live)).nonzero().flatten();
}

// Most values have the rows of another, and then share one tensor.
class SharedRows {
 public:
  using FromFlags = at::Tensor(const at::Tensor& is_live, double least_share);
  SharedRows(const Graph& graph, FromFlags* from_flags, double least_share)
      : graph_(graph), from_flags_(from_flags), least_share_(least_share) {}

  void add(absl::flat_hash_map<ValueId, at::Tensor>& to, ValueId value, const Need& need) {
    if (!need.defined()) return;
    const at::DimVector& sizes = graph_.type(value).sizes;
    Rows rows{{sizes.begin(), sizes.end() - 1}};
    if (const Split* split = graph_.split_of(value); split != nullptr && split->axis < std::ssize(rows.leading))
      rows = {split->with_length(rows.leading, split->size()), *split};
    auto found = std::ranges::find_if(
        made_, [&](const Made& one) { return one.rows == rows && (one.need.is_same(need) || one.need.equal(need)); });
    if (found == made_.end())
      found = made_.insert(found, {need, rows, from_flags_(flags_of(need, rows, graph_.share), least_share_)});
    if (found->live.defined()) to[value] = found->live;
  }

 private:
  struct Made {
    Need need;
    Rows rows;
    at::Tensor live;
  };

  const Graph& graph_;
  FromFlags* from_flags_;
  double least_share_;
  std::vector<Made> made_;
};

}  // namespace

class RowLiveness::Walk {
 public:
  Walk(const RowLiveness& analysis, std::span<const at::Tensor> known)
      : graph_(analysis.graph_), known_(known), needs_(graph_.values.size()) {
    for (const ValueId result : graph_.results()) add(result, {});
    for (auto index = std::ssize(graph_.nodes) - 1; index >= 0; --index) {
      const Node& node = graph_.nodes[index];
      if (!analysis.is_total_[index] || !visit(node, analysis.axes_[index])) {
        for (const ValueId input : node.inputs) add(input, {});
      }
    }
  }

  // A value that a later pass has added needs all its rows.
  Need need_of(ValueId value) const { return value < std::ssize(needs_) ? needs_[value].value_or(Need()) : Need(); }
  // A later pass may let one cast serve the users of an equal one, so a cast has all the rows that its input has.
  Need rows_to_make(ValueId value) const {
    const Node* node = value < std::ssize(needs_) ? graph_.producer(value) : nullptr;
    const Need need = need_of(node != nullptr && is_cast(graph_, *node) ? node->inputs[0] : value);
    return need.defined() && need.size(-1) > 1 ? need.any(-1, /*keepdim=*/true) : need;
  }

  MaskForm mask_form_of(ValueId result) {
    const auto found = attention_of_.find(result);
    if (found == attention_of_.end()) return MaskForm::kGeneral;
    Attention& attention = attentions_[found->second];
    if (!attention.form) attention.form = form_of(attention.mask, attention.queries, attention.lengths);
    return *attention.form;
  }

 private:
  at::Tensor known(const Node& node, size_t input) const {
    const Value& value = graph_.values[node.inputs[input]];
    const bool is_known = value.source == Value::Source::kKnown && known_[value.index].layout() == at::kStrided;
    return is_known ? known_[value.index] : at::Tensor();
  }

  void add(ValueId value, const Need& need) {
    if (graph_.values[value].source == Value::Source::kNode)
      needs_[value] = needs_[value] ? either(*needs_[value], need) : need;
  }

  // Returns false if no rule covers the node.
  bool visit(const Node& node, const std::optional<Axes>& axes) {
    const OperatorView op{graph_, node};
    if (op.result().numel() == 0 || op.input(0).numel() == 0) return false;
    const Need need = need_of(node.result());
    if (node.is("scaled_dot_product_attention")) return visit_attention(op, need);
    if (node.is("index") || node.is("index_select")) return visit_index(op);
    if (node.is("slice") || node.is("narrow") || node.is("select")) {
      if (const std::optional<Need> cut = need_before_cut(op, need)) return add(node.inputs[0], *cut), true;
    }
    if (node.op->definition->movement == Movement::kReshape && op.input(0).dtype == op.result().dtype)
      return add(node.inputs[0], need_before_reshape(op, need)), true;
    if (!axes) return false;

    for (size_t input = 0; input < node.inputs.size(); ++input) {
      if (graph_.values[node.inputs[input]].source != Value::Source::kNode) continue;
      const Need used = used_part(op, input);
      for (const ValueId output : node.outputs) {
        if (output == kNoValue || !needs_[output]) continue;
        const bool fits = graph_.type(output).sizes.size() == axes->result.size() && !axes->later_results;
        add(node.inputs[input],
            both(fits ? need_by_axes(*needs_[output], axes->result, axes->inputs[input]) : Need(), used));
      }
    }
    return true;
  }

  // Returns the part of an input that a known operand does not cancel.
  Need used_part(const OperatorView& op, size_t input) const {
    const Node& node = op.node;
    const at::DimVector& sizes = op.input(static_cast<int>(input)).sizes;
    const at::Tensor other = node.inputs.size() > 1 && input < 2 ? known(node, 1 - input) : at::Tensor();
    if (!other.defined() || other.dim() == 0) return {};
    if (node.op->counts_labels()) {
      const bool has_classes = input == 0 && sizes.size() > 1 && !other.is_floating_point();
      return has_classes ? other.to(at::kLong).ne(op.argument(4).toInt()).unsqueeze(1) : Need();
    }
    // A mask has one number for each token. A larger operand is not worth reading.
    const bool is_mask =
        at::IntArrayRef(sizes) == at::IntArrayRef(op.result().sizes) && (other.size(-1) == 1 || sizes.size() <= 2);
    if (is_mask && node.is("mul")) return with_rank(other.ne(0), sizes.size());
    return is_mask && input == 0 && node.is("masked_fill") ? with_rank(other.logical_not(), sizes.size()) : Need();
  }

  bool visit_index(const OperatorView& op) {
    Tensors inputs{{}};
    for (size_t input = 1; input < op.node.inputs.size(); ++input) {
      if (!inputs.emplace_back(known(op.node, input)).defined()) return false;
    }
    const std::optional<Need> need = need_before_index(op, std::span(inputs).subspan(1));
    if (need) add(op.node.inputs[0], *need);
    return need.has_value();
  }

  // The arguments are (query, key, value, mask, dropout, causal, ...).
  bool visit_attention(const OperatorView& op, const Need& need) {
    const Node& node = op.node;
    const at::Tensor mask = node.inputs.size() > 3 ? known(node, 3) : at::Tensor();
    const auto is_plain = [&](int input) {
      return op.input(input).sizes.size() == 4 && op.input(input).sizes[0] == op.result().sizes[0];
    };
    if (!is_plain(0) || !is_plain(1) || !is_plain(2) || (node.inputs.size() > 3 && !mask.defined())) return false;
    const Need queries = need.defined() ? need.any(at::IntArrayRef{1, 3}, /*keepdim=*/true) : Need();
    add(node.inputs[0], queries);

    // Most layers have the mask and the live queries of the layer above.
    const int64_t keys = op.input(1).sizes[2];
    const std::array lengths{op.input(0).sizes[2], keys};
    const bool is_causal = op.argument(5).toBool();
    const auto is_alike = [&](const Attention& seen) {
      return seen.mask.is_same(mask) && seen.is_causal == is_causal && seen.lengths == lengths &&
             (queries.defined() && seen.queries.defined() ? queries.equal(seen.queries)
                                                          : queries.is_same(seen.queries));
    };
    auto seen = std::ranges::find_if(attentions_, is_alike);
    if (seen == attentions_.end())
      seen =
          attentions_.insert(seen, {mask, is_causal, lengths, queries, need_of_keys(queries, mask, is_causal, keys)});
    attention_of_[node.result()] = seen - attentions_.begin();
    add(node.inputs[1], seen->keys);
    add(node.inputs[2], seen->keys);
    return true;
  }

  struct Attention {
    at::Tensor mask;
    bool is_causal;
    std::array<int64_t, 2> lengths;
    Need queries;
    Need keys;
    std::optional<MaskForm> form;
  };

  const Graph& graph_;
  std::span<const at::Tensor> known_;
  std::vector<std::optional<Need>> needs_;  // The vector is indexed by value, and empty for one without users so far.
  std::vector<Attention> attentions_;
  absl::flat_hash_map<ValueId, size_t> attention_of_;
};

RowLiveness::RowLiveness(Graph graph, double least_share)
    : graph_(std::move(graph)), least_share_(least_share), is_total_(find_total_nodes(graph_)) {
  for (size_t index = 0; const Node& node : graph_.nodes)
    axes_.push_back(is_total_[index++] ? axes_of(graph_, node) : std::nullopt);
}

LiveRows RowLiveness::find(const Graph& fused, std::span<const at::Tensor> known) const {
  Walk walk(*this, known);
  SharedRows lists(fused, rows_to_compute, least_share_);
  SharedRows flags(fused, flags_to_pass, least_share_);
  LiveRows rows;
  for (const Node& node : fused.nodes) {
    if (!node.kernel) continue;
    for (const ValueId value : node.kernel->live_rows_of) lists.add(rows.lists, value, walk.need_of(value));
    if (node.kernel->takes_mask_form) rows.mask_forms[node.result()] = walk.mask_form_of(node.result());
    if (!node.kernel->takes_row_flags) continue;
    Need need = walk.rows_to_make(node.result());
    for (const ValueId output : std::span(node.outputs).subspan(1)) need = either(need, walk.rows_to_make(output));
    flags.add(rows.flags, node.result(), need);
  }
  return rows;
}

}  // namespace pipewright
