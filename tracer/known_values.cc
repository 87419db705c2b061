#include "tracer/known_values.h"

#include <absl/strings/str_cat.h>

#include "pipewright/error.h"
#include "tensors/device_label.h"
#include "tracer/autocast.h"
#include "tracer/script.h"

namespace pipewright {
namespace {

// A script must know of all memories. Otherwise only a GPU is fast enough for the reading of large ones to matter.
size_t fewest_watched_bytes(const StepContext& step, const Script* script) {
  constexpr size_t kLarge = 1 << 16;
  return script != nullptr ? 1 : step.device.is_cpu() ? SIZE_MAX : kLarge;
}

// `call` is absent if no argument depends on the batch.
BufferWrite kind_of_write(const OperatorInfo& op, std::span<const c10::IValue> arguments,
                          const std::optional<ProvenanceTracker::Call>& call, int64_t rows) {
  const bool adds = op.builtin == "add_" || op.builtin == "sub_";
  const Spread added = adds && call && call->inputs.size() == 2 ? call->inputs[1].spread : Spread();
  if (added.is_reduced() && added.combiner == Combiner()) return BufferWrite::kAdds;
  if (call) return BufferWrite::kOther;
  const bool adds_number = adds && (!arguments[1].isTensor() || arguments[1].toTensor().numel() == 1);
  if (!adds_number) return BufferWrite::kPerCall;
  const double number = (arguments[1].isTensor() ? arguments[1].toTensor().item() : arguments[1].toScalar()).toDouble();
  if (std::fmod(number, rows) != 0) return BufferWrite::kPerCall;
  return rows > 1 ? BufferWrite::kAdds : BufferWrite::kOther;
}

}  // namespace

KnownValues::KnownValues(Recording& recording, StepContext& step, const detail::Cuts& cuts, Script* script)
    : recording_(recording),
      step_(step),
      script_(script),
      provenance_(recording),
      editions_(fewest_watched_bytes(step, script)) {
  for (const auto& [tensor, axis] : cuts.tensors) {
    provenance_.set(tensor, {Spread::rows(static_cast<int>(axis))});
    editions_.add(tensor);
  }
  for (ValueId value = 0; value < std::ssize(recording.graph.values); ++value) {
    if (recording.graph.values[value].source == Value::Source::kKnown) values_.push_back(value);
  }
}

void KnownValues::run(const OperatorInfo& op, std::optional<int> draw, std::optional<Autocast> autocast,
                      torch::jit::Stack& stack) {
  const std::span<const c10::IValue> arguments = op.arguments_in(stack);
  const Tensors given = flatten_tensors(arguments);
  const auto value_of = [&](const at::Tensor& tensor) { return find_or_add(tensor); };
  editions_.before(op, given);
  std::optional<ProvenanceTracker::Call> call = provenance_.before(op, arguments, value_of);
  note_writes(op, arguments, call);
  std::optional<Script::Call> line;
  if (script_ != nullptr) line = script_->begin_call(op, draw, autocast, arguments);

  if (draw) recording_.random.seed_draw(*draw);
  if (call_under(autocast, op, stack) && call) call->node.autocast = autocast;
  // Whatever happened to be in that memory would differ between ranks.
  if (op.leaves_memory_unset && !stack.back().toTensor().is_meta()) stack.back().toTensor().zero_();

  const Tensors results = flatten_tensors(op.results_in(stack));
  editions_.after(given, results);
  if (line) script_->end_call(*std::move(line), op.results_in(stack));
  if (call) provenance_.after(*std::move(call), results, value_of);
}

void KnownValues::follow(const OperatorInfo& op, std::span<const c10::IValue> arguments, const Tensors& results) {
  const auto value_of = [&](const at::Tensor& tensor) { return find_or_add(tensor); };
  if (auto call = provenance_.before(op, arguments, value_of)) provenance_.after(*std::move(call), results, value_of);
}

void KnownValues::note_writes(const OperatorInfo& op, std::span<const c10::IValue> arguments,
                              const std::optional<ProvenanceTracker::Call>& call) {
  for (const int argument : op.written(arguments)) {
    for (const at::Tensor& tensor : flatten_tensors(arguments.subspan(argument, 1))) {
      const std::optional<int> buffer = step_.model->buffer_in(tensor);
      if (!buffer) continue;
      step_.buffers.before_known_write(*buffer);
      BufferWrite& kind = recording_.known_writes[*buffer];
      kind = std::max(kind, kind_of_write(op, arguments, call, recording_.rows));
    }
  }
  if (op.role != OperatorInfo::Role::kRefused || !arguments[0].isTensor()) return;
  if (const std::optional<int> buffer = step_.model->buffer_in(arguments[0].toTensor())) {
    throw Error(absl::StrCat(op.public_name(), " replaces the memory of buffer '",
                             step_.model->buffers()[*buffer].name(),
                             "', which cannot be recorded. Use copy_(), or do it between steps."));
  }
}

ValueId KnownValues::value_of(const at::Tensor& tensor) {
  const Unlabelled on_host(tensor);
  const ValueId value = find_or_add(tensor);
  if (script_ != nullptr) script_->add_use(tensor, value);
  return value;
}

at::Tensor KnownValues::zeros_like(const at::Tensor& tensor) {
  at::Tensor zeros = at::zeros({}, tensor.options()).expand(tensor.sizes());
  if (script_ != nullptr) script_->add_constant(zeros);
  return zeros;
}

ValueId KnownValues::find_or_add(const at::Tensor& tensor) {
  auto [copy, digest] = snapshot_of(tensor);
  // Tensors that are equal here may differ in the whole batch, unless they also come about in the same way.
  const Provenance provenance = provenance_.of(tensor);
  Digest origin = Digest().add(provenance.total).add(provenance.is_drawn).add_all(provenance.read_from);
  provenance.spread.add_to(origin);
  const auto [found, fresh] = by_digest_.try_emplace(Digest(origin).add(digest).value());
  if (!fresh) return found->second;

  const auto index = static_cast<int>(recording_.known.size());
  if (index == std::ssize(values_)) {
    TensorType type = TensorType::of(tensor);
    type.requires_grad = false;
    type.offset = 0;
    values_.push_back(recording_.builder().add_source(Value::Source::kKnown, index, type));
  }
  recording_.known.push_back(std::move(copy));
  recording_.provenance.push_back(provenance);
  recording_.known_digest.add(digest);
  recording_.provenance_digest.add(origin.value());
  return found->second = values_[index];
}

// The host cannot write to a GPU's memory through a pointer, so there the version counter is as good as an edition.
Snapshots::Snapshot KnownValues::snapshot_of(const at::Tensor& tensor) {
  const bool is_versioned = is_on_gpu(tensor) && tensor.has_storage() && !tensor.is_inference();
  const std::optional<uint64_t> edition =
      is_versioned ? Digest().add(reinterpret_cast<uintptr_t>(storage_of(tensor))).add(tensor._version()).value()
                   : editions_.of(tensor);
  if (!edition || tensor.is_conj() || tensor.is_neg()) return step_.snapshots.take(tensor);

  Digest view = Digest().add(*edition).add(tensor.storage_offset());
  TensorType::of(tensor).add_to(view);
  if (const auto found = taken_.find(view.value()); found != taken_.end()) return found->second;
  if (is_versioned) held_.push_back(tensor);
  return taken_[view.value()] = step_.snapshots.take(tensor);
}

}  // namespace pipewright
