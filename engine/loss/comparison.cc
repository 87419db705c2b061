#include "engine/loss/comparison.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "engine/loss/part.h"
#include "ir/axis_rules.h"

namespace pipewright {
namespace {

// A count may have a small number added to it, against a division by zero.
constexpr double kTolerance = 1e-4;

// LibTorch and the recorder add these only where sizes or strides call for them, which differ in a batch of one row.
bool is_incidental(const Node& node) {
  return node.is("contiguous") || node.is("as_strided") ||
         (node.op != nullptr && node.op->definition->movement == Movement::kReshape);
}

// Calls `visit` with each node and its lineage, which is unique in the recording.
void for_each_lineage(const Recording& recording, absl::FunctionRef<void(const Node&, uint64_t)> visit) {
  const Graph& graph = recording.graph;
  std::vector<uint64_t> lineages(graph.values.size());
  std::vector<bool> is_weight(graph.values.size());
  for (size_t i = 0; i < graph.values.size(); ++i) {
    is_weight[i] = graph.values[i].source == Value::Source::kParameter;
    if (is_weight[i]) lineages[i] = Digest(graph.values[i].index).add(graph.values[i].ordinal).value();
  }
  absl::flat_hash_map<uint64_t, int> seen;
  for (const std::vector<Node>* nodes : {&recording.derivations, &graph.nodes}) {
    for (const Node& node : *nodes) {
      const auto* lead = std::ranges::find_if(node.inputs, [&](ValueId input) -> bool { return is_weight[input]; });
      const bool has_weight = lead != node.inputs.end();
      if (!has_weight) lead = std::ranges::find_if(node.inputs, [&](ValueId input) { return lineages[input] != 0; });
      const uint64_t before = lead == node.inputs.end() ? 0 : lineages[*lead];
      Digest digest = Digest(node.op != nullptr ? node.op->digest : 0).add(nodes == &graph.nodes).add(before);
      digest.add(seen[digest.value()]++);
      visit(node, digest.value());
      for (size_t i = 0; nodes == &graph.nodes && i < node.outputs.size(); ++i) {
        if (node.outputs[i] == kNoValue) continue;
        lineages[node.outputs[i]] = is_incidental(node) ? before : Digest(digest).add(i).value();
        is_weight[node.outputs[i]] = has_weight && node.inputs.size() == 1;
      }
    }
  }
}

bool is_close(double a, double b) { return std::abs(a - b) <= kTolerance * std::abs(b); }

// A kernel may round an element in another way at another place in its tensor.
bool are_equal(const at::Tensor& a, const at::Tensor& b) {
  if (a.is_same(b) || a.sizes() != b.sizes()) return a.is_same(b);
  if (!a.is_floating_point()) return at::equal(a, b);
  const double tolerance = at::isReducedFloatingType(a.scalar_type()) ? 1e-2 : 1e-5;
  const double size = a.numel() == 0 ? 0 : a.nan_to_num(0, 0, 0).abs().mean().item<double>();
  return at::allclose(a, b, tolerance, std::min(size, 1.0) * tolerance, /*equal_nan=*/true);
}

// Returns whether all the tensors are filled with one number, as those from zeros_like are.
bool have_one_fill(std::span<const at::Tensor> tensors) {
  if (tensors[0].numel() == 0) return false;
  const at::Tensor fill = without_repeats(tensors[0]).flatten()[0];
  return std::ranges::all_of(tensors,
                             [&](const at::Tensor& t) { return without_repeats(t).eq(fill).all().item<bool>(); });
}

std::vector<double> numbers_in(const Recording& recording, std::span<const Node> nodes) {
  std::vector<double> numbers;
  for (const Node& node : nodes) {
    for (int argument = 0; argument < std::ssize(node.arguments); ++argument) {
      if (const std::optional<double> number = number_at(recording, node, argument)) numbers.push_back(*number);
    }
  }
  return numbers;
}

}  // namespace

std::optional<double> number_at(const Recording& recording, const Node& node, int argument) {
  if (node.op == nullptr || node.outputs.empty() || node.outputs.back() == kNoValue ||
      node.op->shape_only_argument == argument)
    return std::nullopt;
  if (node.op->definition->axes != axis_rules::pointwise_axes) {
    // A loss may take a margin or a threshold.
    const c10::IValue& given = node.arguments[argument];
    const bool is_setting = given.isDouble() && node.op->handle.schema().argumentIndexWithName("reduction");
    return is_setting ? std::optional(given.toDouble()) : std::nullopt;
  }
  if (const std::optional<int> input = node.input_for(argument)) {
    const Provenance* provenance = recording.provenance_of(node.inputs[*input]);
    if (provenance == nullptr || provenance->total != 0 || provenance->spread.has_rows()) return std::nullopt;
    const at::Tensor contents = recording.contents_of(node.inputs[*input]);
    const bool is_number = contents.numel() == 1 && contents.layout() == at::kStrided && !contents.is_complex() &&
                           contents.scalar_type() != at::kBool && !provenance->is_drawn;
    return is_number ? std::optional(contents.item<double>()) : std::nullopt;
  }
  const c10::Argument& declared = node.op->handle.schema().arguments()[argument];
  const c10::IValue& given = node.arguments[argument];
  const c10::TypePtr& type = declared.type();
  const bool is_scalar =
      type->kind() == c10::TypeKind::NumberType ||
      (type->kind() == c10::TypeKind::OptionalType && type->containedType(0)->kind() == c10::TypeKind::NumberType);
  if (!is_scalar || !(given.isInt() || given.isDouble())) return std::nullopt;
  const double number = given.toScalar().toDouble();
  return declared.name() == "alpha" && number == 1 ? std::nullopt : std::optional(number);
}

Alignment::Alignment(const Recording& from, const Recording& to) : from_(from), to_(to) {
  if (&from == &to) return;
  absl::flat_hash_map<uint64_t, const Node*> by_lineage;
  for_each_lineage(to, [&](const Node& node, uint64_t lineage) { by_lineage[lineage] = &node; });
  for_each_lineage(from, [&](const Node& node, uint64_t lineage) {
    const auto found = by_lineage.find(lineage);
    if (found != by_lineage.end() && (node.function || found->second->inputs.size() == node.inputs.size()))
      nodes_[&node] = found->second;
  });
}

const Node* Alignment::find(const Node& node) const {
  if (&from_ == &to_) return &node;
  const auto found = nodes_.find(&node);
  return found == nodes_.end() ? nullptr : found->second;
}

ValueId Alignment::find(ValueId value) const {
  if (&from_ == &to_) return value;
  const Value& own = from_.graph.values[value];
  if (own.source == Value::Source::kParameter) {
    const auto found = std::ranges::find_if(
        to_.graph.values, [&](const Value& other) { return other.source == own.source && other.index == own.index; });
    return found == to_.graph.values.end() ? kNoValue : static_cast<ValueId>(found - to_.graph.values.begin());
  }
  const Node* node = from_.graph.producer(value);
  if (node == nullptr) return kNoValue;
  const Node* other = find(*node);
  if (other == nullptr) return node->is("contiguous") ? find(node->inputs[0]) : kNoValue;
  const size_t position = std::ranges::find(node->outputs, value) - node->outputs.begin();
  return position < other->outputs.size() ? other->outputs[position] : kNoValue;
}

Comparison::Comparison(const Recording& subject, const Recording& whole, std::span<const Recording* const> pieces)
    : subject_(subject), alignments_{{subject, whole}} {
  for (const Recording* piece : pieces) alignments_.emplace_back(subject, *piece);
}

std::vector<const Node*> Comparison::counterparts(const Node& node) const {
  std::vector<const Node*> nodes;
  for (const Alignment& alignment : alignments_) {
    if (nodes.emplace_back(alignment.find(node)) == nullptr) return {};
  }
  return nodes;
}

std::vector<at::IntArrayRef> Comparison::sizes_of(ValueId value) const {
  std::vector<at::IntArrayRef> sizes;
  for (const Alignment& alignment : alignments_) {
    const ValueId other = alignment.find(value);
    if (other == kNoValue) return {};
    sizes.emplace_back(alignment.to().graph.type(other).sizes);
  }
  return sizes;
}

// The result is mixed if the sizes add up along several axes.
std::optional<Spread> Comparison::spread_of(std::span<const at::IntArrayRef> sizes) const {
  if (sizes.empty() || std::ranges::any_of(sizes, [&](auto other) { return other.size() != sizes[0].size(); }))
    return std::nullopt;
  std::optional<Spread> found;
  for (int axis = 0; axis < std::ssize(sizes[0]); ++axis) {
    int64_t sum = 0;
    bool differs = false;
    bool counts_rows = true;
    for (size_t i = 1; i < sizes.size(); ++i) {
      sum += sizes[i][axis];
      differs |= sizes[i][axis] != sizes[0][axis];
      counts_rows &= sizes[i][axis] == alignments_[i].to().rows;
    }
    if (!differs) continue;
    if (sum != sizes[0][axis]) return std::nullopt;
    found = found ? Spread::mixed() : Spread::rows(axis, counts_rows ? Spread::Order::kEven : Spread::Order::kRouted);
  }
  return found;
}

std::optional<Spread> Comparison::spread_by_size(ValueId value) const {
  const std::optional<Spread> spread = spread_of(sizes_of(value));
  return spread && spread->has_rows() ? spread : std::nullopt;
}

bool Comparison::has_one_shape(ValueId value) const {
  const std::vector<at::IntArrayRef> sizes = sizes_of(value);
  return !sizes.empty() && std::ranges::count(sizes, sizes[0]) == std::ssize(sizes);
}

std::vector<at::Tensor> Comparison::contents_of(const Node& node, int input) const {
  std::vector<at::Tensor> tensors;
  for (size_t i = 0; const Node* other : counterparts(node)) {
    const at::Tensor& tensor = tensors.emplace_back(alignments_[i++].to().contents_of(other->inputs[input]));
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.dtype() != tensors[0].dtype()) return {};
  }
  return tensors;
}

bool Comparison::bears_out(const Node& node, int input) const {
  const Provenance& provenance = *subject_.provenance_of(node.inputs[input]);
  const Spread& spread = provenance.spread;
  const std::vector<at::Tensor> tensors = contents_of(node, input);
  if (tensors.empty() || provenance.is_drawn || !provenance.read_from.empty() || !tensors[0].is_floating_point() ||
      !(spread.is_even() || (spread.is_reduced() && spread.combiner == Combiner()))) {
    return true;
  }
  const auto across = [&](const at::Tensor& tensor) {
    at::DimVector sizes(tensor.sizes());
    if (spread.has_rows() && spread.axis < tensor.dim()) sizes[spread.axis] = -1;
    return sizes;
  };
  std::vector<Portion> shares;
  for (const at::Tensor& piece : std::span(tensors).subspan(1)) {
    if (across(piece) != across(tensors[0]) || (spread.has_rows() && piece.size(spread.axis) % spread.blocks != 0))
      return true;
    shares.push_back({piece});
  }
  const at::Tensor joined = combine(spread, shares, tensors[0].options());
  // A sum of many terms of both signs is mostly rounding.
  const at::Tensor size = spread.has_rows() ? at::Tensor() : at::stack(tensors).abs().sum(0);
  return spread.has_rows() ? are_equal(joined, tensors[0])
                           : !(joined - tensors[0]).abs().gt(1e-2 * size).any().item<bool>();
}

std::optional<Spread> Comparison::spread_by_contents(const Node& node, int input) const {
  const std::vector<at::Tensor> tensors = contents_of(node, input);
  if (tensors.empty()) return std::nullopt;
  std::vector<at::IntArrayRef> sizes;
  for (const at::Tensor& tensor : tensors) sizes.push_back(tensor.sizes());
  const std::optional<Spread> by_size = spread_of(sizes);
  if (subject_.provenance_of(node.inputs[input])->is_drawn) return by_size;
  if (std::ranges::all_of(tensors, [&](const at::Tensor& t) { return are_equal(t, tensors[0]); }) ||
      have_one_fill(tensors))
    return Spread();
  if (!by_size) {
    // Sizes that differ in some other way come from the rows' contents, as when a batch is trimmed to its longest row.
    return std::ranges::count(sizes, sizes[0]) == std::ssize(sizes) ? std::optional(Spread::mixed()) : std::nullopt;
  }
  const bool joins =
      by_size->has_rows() && are_equal(at::cat(at::TensorList(tensors).slice(1), by_size->axis), tensors[0]);
  return joins ? by_size : Spread::mixed();
}

Growth Comparison::growth_of(const Node& node, int argument) const {
  std::vector<double> numbers;
  for (size_t i = 0; const Node* other : counterparts(node)) {
    const std::optional<double> number = number_at(alignments_[i++].to(), *other, argument);
    if (!number) return Growth::kUnknown;
    numbers.push_back(*number);
  }
  if (numbers.empty()) return Growth::kUnknown;
  const auto is_same = [&](double number) { return number == numbers[0] || std::isnan(numbers[0]); };
  if (std::ranges::all_of(numbers, is_same)) return Growth::kNone;
  const auto sum_of = [&](auto map) {
    return std::transform_reduce(numbers.begin() + 1, numbers.end(), 0.0, std::plus(), map);
  };
  if (is_close(sum_of(std::identity()), numbers[0])) return Growth::kAdds;
  return is_close(sum_of([](double number) { return 1 / number; }), 1 / numbers[0]) ? Growth::kReciprocalAdds
                                                                                    : Growth::kOther;
}

bool Comparison::has_one_backward(const Node& function) const {
  const std::vector<double> own = numbers_in(subject_, function.function->backward);
  for (size_t i = 0; const Node* other : counterparts(function)) {
    if (numbers_in(alignments_[i++].to(), other->function->backward) != own) return false;
  }
  return true;
}

}  // namespace pipewright
