#include "ir/needs.h"

#include <ATen/ATen.h>

namespace pipewright {
namespace {

// Returns a need for nothing, which has the input's size on the `spanned` axes.
Need canvas(const TensorType& input, at::DimVector sizes, std::span<const int64_t> spanned) {
  for (const int64_t axis : spanned) sizes[axis] = input.sizes[axis];
  return at::zeros(sizes, at::kBool);
}

// A key whose bias lies this far below another's gets a weight of exactly zero, whatever the scores.
at::Tensor visible_by(const at::Tensor& mask) {
  constexpr double kGap = 5e8;
  if (mask.scalar_type() == at::kBool) return mask;
  return mask.ge(mask.amax(-1, /*keepdim=*/true) - kGap);
}

}  // namespace

Need either(const Need& a, const Need& b) {
  if (a.is_same(b)) return a;
  return a.defined() && b.defined() ? a | b : Need();
}

Need both(const Need& a, const Need& b) { return !a.defined() ? b : !b.defined() ? a : a & b; }

Need with_rank(const at::Tensor& mask, size_t rank) {
  at::DimVector sizes(rank - mask.dim(), 1);
  sizes.append(mask.sizes().begin(), mask.sizes().end());
  return mask.reshape(sizes);
}

Need need_by_axes(const Need& need, const Axes::Labels& result, const Axes::Labels& input) {
  if (!need.defined()) return need;
  at::DimVector mixed;
  at::DimVector places(input.size(), -1);
  bool is_unchanged = input.size() == result.size();
  for (int64_t axis = 0; axis < need.dim(); ++axis) {
    if (need.size(axis) == 1) continue;
    const auto* found = result[axis] == Axes::kWhole ? input.end() : std::ranges::find(input, result[axis]);
    found == input.end() ? mixed.push_back(axis) : void(places[found - input.begin()] = axis);
    is_unchanged &= found - input.begin() == axis;
  }
  if (is_unchanged) return need;

  const Need kept = mixed.empty() ? need : need.any(at::IntArrayRef(mixed), /*keepdim=*/true);
  at::DimVector sizes;
  at::DimVector strides;
  for (const int64_t axis : places) {
    sizes.push_back(axis < 0 ? 1 : kept.size(axis));
    strides.push_back(axis < 0 ? 0 : kept.stride(axis));
  }
  return kept.as_strided(sizes, strides);
}

// The elements keep their order, and along the last axes of either shape all are needed alike.
Need need_before_reshape(const OperatorView& op, const Need& need) {
  if (!need.defined()) return need;
  at::DimVector spread = op.result().sizes;
  int64_t alike = 1;
  for (int64_t axis = need.dim() - 1; axis >= 0 && need.size(axis) == 1; --axis)
    alike *= std::exchange(spread[axis], 1);
  at::DimVector sizes = op.input(0).sizes;
  for (auto axis = std::ssize(sizes) - 1; axis >= 0 && alike % sizes[axis] == 0; --axis)
    alike /= std::exchange(sizes[axis], 1);
  spread.push_back(alike);
  return need.unsqueeze(-1).expand(spread).reshape(sizes);
}

// The operator takes a view, so it can mark the elements itself.
std::optional<Need> need_before_cut(const OperatorView& op, const Need& need) {
  const TensorType& input = op.input(0);
  const int64_t axis = c10::maybe_wrap_dim(op.argument(1).toInt(), std::ssize(input.sizes));
  if (op.node.inputs.size() > 1 || axis == std::ssize(input.sizes) - 1) return std::nullopt;
  if (input.sizes == op.result().sizes) return need;

  at::DimVector sizes = need.defined() ? at::DimVector(need.sizes()) : at::DimVector(op.result().sizes.size(), 1);
  if (sizes.size() < input.sizes.size()) sizes.insert(sizes.begin() + axis, 1);
  Need marked = canvas(input, sizes, {&axis, 1});
  torch::jit::Stack stack = op.node.bind({&marked, 1});
  op.node.op->handle.callBoxed(stack);
  need.defined() ? stack.front().toTensor().copy_(need) : stack.front().toTensor().fill_(true);
  return marked;
}

std::optional<Need> need_before_index(const OperatorView& op, std::span<const at::Tensor> indices) {
  const TensorType& input = op.input(0);
  if (input.sizes.empty()) return std::nullopt;
  c10::List<std::optional<at::Tensor>> list;
  at::DimVector spanned;
  int64_t axis = 0;
  for (size_t i = 0; const at::Tensor& index : indices) {
    const int64_t place = op.node.is("index") ? op.node.slots[++i].element
                                              : c10::maybe_wrap_dim(op.argument(1).toInt(), std::ssize(input.sizes));
    for (; std::ssize(list) < place; ++axis) list.push_back(std::nullopt);
    list.push_back(index);
    const bool is_mask = index.element_size() == 1;
    for (int64_t left = is_mask ? index.dim() : 1; left > 0; --left) spanned.push_back(axis++);
  }
  if (axis >= std::ssize(input.sizes)) return std::nullopt;
  try {
    return canvas(input, at::DimVector(input.sizes.size(), 1), spanned).index_put_(list, at::ones({}, at::kBool));
  } catch (const c10::Error&) {
    return std::nullopt;  // An index is out of range, which the operator will report with its place.
  }
}

Need need_of_keys(const Need& queries, const at::Tensor& mask, bool is_causal, int64_t keys) {
  if (mask.defined()) {
    const at::Tensor seen = both(with_rank(visible_by(without_repeats(mask)), 4), queries);
    return seen.view(at::kByte).amax({1, 2}, /*keepdim=*/true).view(at::kBool).transpose(2, 3);
  }
  if (!queries.defined()) return queries;
  if (!is_causal || queries.size(2) == 1) return queries.any(2, /*keepdim=*/true);
  const at::Tensor last = (queries * at::arange(1, queries.size(2) + 1).unsqueeze(1)).amax(2, /*keepdim=*/true);
  return at::arange(keys).unsqueeze(1).lt(last);
}

MaskForm form_of(const at::Tensor& mask, const Need& queries, std::array<int64_t, 2> lengths) {
  const at::Tensor given = with_rank(without_repeats(mask), 4);
  const at::Tensor visible = visible_by(given);
  const auto never = [&](const at::Tensor& flags) {
    return both(flags, queries).view(at::kByte).max().item<int>() == 0;
  };
  if (given.is_floating_point() && !(never(visible & given.ne(0)) && never(given.isnan()))) return MaskForm::kGeneral;
  if (never(visible.logical_not())) return MaskForm::kShowsAll;
  const bool is_causal = lengths[0] == lengths[1] && never(visible ^ at::ones(lengths, at::kBool).tril_());
  return is_causal ? MaskForm::kCausal : MaskForm::kGeneral;
}

}  // namespace pipewright
