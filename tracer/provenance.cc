#include "tracer/provenance.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "tensors/model_tensors.h"
#include "tracer/label_count.h"

namespace pipewright {
namespace {

// A derivation keeps a copy of its operands, so larger ones count as mixing rows.
constexpr int64_t kMostElements = 1 << 20;
// In generation, each token comes from the reads of all before it.
constexpr size_t kMostReads = 16;

bool is_plain(const at::Tensor& tensor) { return tensor.layout() == at::kStrided && !tensor.is_nested(); }

bool can_keep(const at::Tensor& tensor) {
  return is_plain(tensor) && tensor.is_cpu() && !tensor.is_quantized() && !tensor.requires_grad() &&
         tensor.numel() <= kMostElements;
}

bool has_plain_rows(const Provenance& provenance) { return provenance.spread.has_rows() && provenance.total == 0; }

// Returns what can be said of any other view of a tensor's memory.
Provenance of_any_view(const Provenance& provenance) {
  const bool is_same = provenance.spread.is_same() && provenance.total == 0;
  return {.spread = has_plain_rows(provenance) ? Spread::lost()
                    : is_same                  ? Spread()
                                               : Spread::mixed(),
          .is_drawn = provenance.is_drawn,
          .cause = provenance.cause,
          .read_from = provenance.read_from};
}

// Noise that has one item for each row belongs to the rows. Random integers may be a permutation of them.
bool is_noise_for_rows(const at::Tensor& tensor, int64_t rows) {
  return tensor.is_floating_point() && tensor.dim() > (rows > 1 ? 0 : 1) && tensor.size(0) == rows;
}

}  // namespace

Provenance ProvenanceTracker::of(const at::Tensor& tensor) const {
  const auto own = tensors_.find(tensor.unsafeGetTensorImpl());
  const auto memory = memories_.find(storage_of(tensor));
  if (memory == memories_.end()) return own == tensors_.end() ? Provenance() : own->second.provenance;
  Provenance shared = memory->second.provenance;
  if (own != tensors_.end() && (own->second.writes_seen == memory->second.writes ||
                                (has_plain_rows(own->second.provenance) && has_plain_rows(shared)))) {
    return own->second.provenance;
  }
  shared.spread = shared.spread.or_leading(TensorType::of(tensor), recording_.rows);
  return shared;
}

void ProvenanceTracker::set(const at::Tensor& tensor, const Provenance& provenance) {
  int writes = 0;
  if (tensor.has_storage()) {
    const OfMemory fresh{tensor.storage().getWeakStorageImpl(), of_any_view(provenance)};
    writes = memories_.try_emplace(storage_of(tensor), fresh).first->second.writes;
  }
  tensors_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                            OfTensor{decltype(OfTensor::tensor)(tensor.getIntrusivePtr()), provenance, writes});
}

void ProvenanceTracker::note_write(const at::Tensor& tensor, const Provenance& provenance) {
  if (const auto memory = memories_.find(storage_of(tensor)); memory != memories_.end()) {
    memory->second.provenance = of_any_view(provenance);
    ++memory->second.writes;
  }
  set(tensor, provenance);
}

std::optional<ProvenanceTracker::Call> ProvenanceTracker::before(const OperatorInfo& op,
                                                                 std::span<const c10::IValue> arguments,
                                                                 ValueOf value_of) const {
  const auto is_followed = [&](const at::Tensor& tensor) {
    return tensor.defined() &&
           (tensors_.contains(tensor.unsafeGetTensorImpl()) || memories_.contains(storage_of(tensor)));
  };
  const bool draws = op.random && !op.is_custom();
  if (!draws && std::ranges::none_of(flatten_tensors(arguments), is_followed)) return std::nullopt;

  Call call{{.op = &op}};
  torch::jit::Stack copies(arguments.begin(), arguments.end());
  call.node.unbind(copies, [&](const at::Tensor& tensor, Node::Slot slot) {
    call.tensors.push_back(tensor);
    call.inputs.push_back(op.shape_only_argument == slot.argument ? Provenance() : of(tensor));
  });
  const std::span<const int> written = op.written(arguments);
  const bool writes_self = written.size() == 1 && written.front() == 0 && arguments[0].isTensor() &&
                           op.role == OperatorInfo::Role::kOrdinary && call.tensors[0].is_non_overlapping_and_dense();
  call.is_derivation = std::ranges::any_of(call.inputs, [](const Provenance& input) { return input.total != 0; }) &&
                       op.contents_read(arguments) != OperatorInfo::Reads::kAll && !op.random &&
                       (written.empty() || writes_self) && std::ranges::all_of(call.tensors, can_keep);
  if (!call.is_derivation) return call;
  for (const at::Tensor& tensor : call.tensors) call.node.inputs.push_back(value_of(tensor));
  if (writes_self) call.node.writes.push_back({.input = 0, .output = 1, .detached = false});
  return call;
}

void ProvenanceTracker::after(Call call, const Tensors& results, ValueOf value_of) {
  const OperatorInfo& op = *call.node.op;
  Tensors defined;
  std::ranges::copy_if(results, std::back_inserter(defined), &at::Tensor::defined);
  call.is_derivation &= defined.size() == results.size() && std::ranges::all_of(results, can_keep);
  const absl::InlinedVector<Provenance, 2> found = follow(call, defined);
  if (results.empty() && call.inputs.size() == 1 && call.inputs[0].cause != nullptr)
    recording_.note_read(call.tensors[0], kNoValue);
  const bool writes = op.handle.schema().is_mutable();
  for (size_t i = 0; i < defined.size(); ++i) {
    const bool is_input = std::ranges::any_of(call.tensors, [&](const at::Tensor& t) { return t.is_same(defined[i]); });
    if (is_input && writes) note_write(defined[i], found[i]);
    if (!is_input && (!found[i].spread.is_same() || found[i].is_drawn || found[i].total != 0))
      set(defined[i], found[i]);
    // An operator that hands back its input, as a needless cast does, derives nothing.
    call.is_derivation &= (writes || !is_input) && found[i].total != 0;
  }
  if (!call.is_derivation || results.empty()) return;
  if (writes) call.node.outputs.push_back(kNoValue);
  for (const at::Tensor& result : results) call.node.outputs.push_back(value_of(result));
  recording_.provenance_digest.add(op.digest).add_all(call.node.inputs);
  recording_.derivations.push_back(std::move(call.node));
}

bool ProvenanceTracker::takes_read_number(const Call& call) const {
  if (recording_.read_numbers.empty()) return false;
  const auto was_read = [&](const c10::IValue& argument) {
    return argument.isDouble() && !std::isnan(argument.toDouble()) &&
           recording_.read_numbers.contains(argument.toDouble());
  };
  return std::ranges::any_of(call.node.arguments, was_read) ||
         std::ranges::any_of(call.tensors, [&](const at::Tensor& t) {
           return t.unsafeGetTensorImpl()->is_wrapped_number() && was_read(t.item());
         });
}

absl::InlinedVector<Provenance, 2> ProvenanceTracker::follow(const Call& call, const Tensors& results) {
  const OperatorInfo& op = *call.node.op;
  Provenance common{.spread = Spread::lost(), .is_drawn = op.random && !op.is_custom(), .cause = &op};
  bool has_total = false;
  for (const Provenance& input : call.inputs) {
    common.is_drawn |= input.is_drawn;
    has_total |= input.total != 0;
    if ((input.total != 0 || input.spread.is_mixed()) && (input.cause != nullptr || common.cause == &op))
      common.cause = input.cause;
    for (const ValueId value : input.read_from) {
      if (std::ranges::count(common.read_from, value) == 0 && common.read_from.size() < kMostReads)
        common.read_from.push_back(value);
    }
  }
  absl::InlinedVector<Provenance, 2> found(results.size(), common);
  if (results.empty() || !std::ranges::all_of(call.tensors, is_plain) || !std::ranges::all_of(results, is_plain))
    return found;

  Graph graph;
  Node node{.op = &op, .arguments = call.node.arguments, .slots = call.node.slots};
  const auto add_value = [&](const at::Tensor& tensor) {
    graph.values.push_back({.source = Value::Source::kKnown, .index = 0, .type = TensorType::of(tensor)});
    return static_cast<ValueId>(graph.values.size() - 1);
  };
  std::ranges::transform(call.tensors, std::back_inserter(node.inputs), add_value);
  std::ranges::transform(results, std::back_inserter(node.outputs), add_value);
  absl::InlinedVector<Spread, 4> inputs;
  for (const Provenance& input : call.inputs) inputs.push_back(input.spread);
  const auto contents = [&](int input) {
    const bool is_overwritten = op.handle.schema().is_mutable() && call.tensors[input].is_same(results.front());
    const bool is_fixed = !call.inputs[input].is_drawn && call.inputs[input].total == 0 && !is_overwritten;
    return is_fixed && call.tensors[input].is_cpu() ? call.tensors[input] : at::Tensor();
  };
  const RowAnswer answer = follow_rows({graph, node, inputs, recording_.rows, contents});

  for (size_t i = 0; i < results.size(); ++i) {
    Provenance& own = found[i];
    own.spread = answer.outputs[i].or_leading(graph.type(node.outputs[i]), recording_.rows);
    if (own.spread.is_same() && op.random && !op.is_custom() && is_noise_for_rows(results[i], recording_.rows))
      own.spread = Spread::rows(0);
    const bool is_doubtful = answer.is_doubtful || (answer.is_assumed && results[i].dim() < 3) ||
                             op.role == OperatorInfo::Role::kViewInPlace;
    if (own.spread.has_rows() ? takes_read_number(call) : own.spread.combiner.needs_inputs())
      own.spread = Spread::mixed();
    if (has_total && (!call.is_derivation || own.spread.is_reduced())) own.spread = Spread::mixed();
    if (is_doubtful && !own.spread.is_same() && !own.spread.is_mixed()) {
      own.spread = Spread::mixed();
      if (!has_total) own.cause = nullptr;
    }
    if (own.spread.is_reduced()) {
      own.terms = op.counts_labels() ? count_labels(graph, node, [&](int input) { return call.tensors[input]; })
                                     : terms_reduced(graph, node, own.spread, recording_.rows);
      if (own.spread.combiner == Combiner() && results[i].numel() == 1 && results[i].is_cpu() &&
          !results[i].is_complex())
        recording_.known_sums.push_back(results[i].item<double>());
    }
    if (own.spread.is_reduced() || (has_total && !own.spread.is_mixed())) own.total = ++totals_;
    if (own.total == 0 && !own.spread.is_mixed()) own.cause = nullptr;
  }
  return found;
}

}  // namespace pipewright
