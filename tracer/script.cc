#include "tracer/script.h"

#include <absl/container/flat_hash_set.h>

#include <ranges>

#include "tensors/device_label.h"
#include "tensors/modes.h"
#include "tracer/known_values.h"
#include "tracer/label_count.h"

namespace pipewright {
namespace {

// A buffer that an earlier microbatch has written an activation to is recorded in another way from then on.
uint64_t key_of(const detail::BoundMicrobatch& microbatch, const StepContext& step) {
  Digest key = Digest().add(microbatch.rows).add(step.buffers.states().size());
  for (const auto& [tensor, axis] : microbatch.cuts.tensors) TensorType::of(tensor).add_to(key.add(axis));
  return key.value();
}

}  // namespace

class Script::Replay {
 public:
  Replay(const Script& script, const detail::Cuts& cuts, KnownValues& known) : known_(known) {
    for (int slot = 0; const auto& [tensor, axis] : cuts.tensors) {
      tensors_[slot++] = tensor.tensor_data();
      set_label(tensors_[slot - 1], at::kCPU);
      known.provenance().set(tensors_[slot - 1], {Spread::rows(static_cast<int>(axis))});
      lasting_.insert(storage_of(tensor));
    }
    for (const auto& [slot, alias, copy] : script.given_) {
      tensors_[slot] = alias.defined() ? alias : copy_of(copy);
      if (alias.defined()) lasting_.insert(storage_of(alias));
    }
  }

  // Each returns whether the line went as it did the first time.
  bool operator()(const Use& use) { return known_.value_of(tensors_.at(use.slot)) == use.value; }
  bool operator()(const Alias& alias) {
    const at::Tensor view =
        tensors_.at(alias.original).as_strided(alias.type.sizes, alias.type.strides, alias.type.offset);
    tensors_[alias.slot] = view.tensor_data();
    return true;
  }
  bool operator()(const Call& call) {
    const Node& node = call.node;
    Tensors inputs;
    for (const int slot : node.inputs) inputs.push_back(tensors_.at(slot));
    torch::jit::Stack stack = node.bind(inputs);
    for (const int argument : node.op->written(stack)) {
      for (const at::Tensor& tensor : flatten_tensors({&stack[argument], 1})) {
        if (lasting_.contains(storage_of(tensor))) overwritten_.emplace_back(tensor, copy_of(tensor));
      }
    }
    known_.run(*node.op, node.draw, node.autocast, stack);

    const Tensors results = flatten_tensors(stack);
    if (results.size() != node.outputs.size()) return false;
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].defined() && !TensorType::of(results[i]).same_view(call.types[i])) return false;
      tensors_[node.outputs[i]] = results[i];
    }
    return std::ranges::equal(stack, call.returns, [](const c10::IValue& now, const c10::IValue& then) {
      return may_hold_tensors(now) || now == then;
    });
  }

  void undo() const {
    for (const auto& [tensor, before] : std::views::reverse(overwritten_))
      without_repeats(tensor).copy_(without_repeats(before));
  }

 private:
  KnownValues& known_;
  absl::flat_hash_map<int, at::Tensor> tensors_;  // The key is the slot.
  // A recording will start from these memories if the replay fails.
  absl::flat_hash_set<const c10::StorageImpl*> lasting_;
  std::vector<std::pair<at::Tensor, at::Tensor>> overwritten_;
};

Script::Script(const detail::BoundMicrobatch& microbatch, const StepContext& step, const Recording& recording)
    : key_(key_of(microbatch, step)), first_(recording) {
  for (const auto& [tensor, axis] : microbatch.cuts.tensors) add_slot(tensor);
  if (microbatch.is_given || microbatch.cuts.has_ranges)
    refuse("takes microbatches that the program has cut itself, or members that are no tensors");
}

Script::Call Script::begin_call(const OperatorInfo& op, std::optional<int> draw, std::optional<Autocast> autocast,
                                std::span<const c10::IValue> arguments) {
  if (op.builtin == "lift_fresh") add_constant(arguments[0].toTensor());
  if (std::ranges::any_of(arguments, &c10::IValue::isGenerator)) refuse("draws from a generator of its own");
  Call call{{.op = &op, .autocast = autocast, .draw = draw}};
  torch::jit::Stack copies(arguments.begin(), arguments.end());
  call.node.unbind(copies, [&](const at::Tensor& tensor, Node::Slot) { call.node.inputs.push_back(slot_of(tensor)); });
  return call;
}

void Script::end_call(Call call, std::span<const c10::IValue> results) {
  for (const c10::IValue& value : results) {
    call.returns.push_back(map_tensors(value, [&](const at::Tensor& result) {
      const auto found = slots_.find(result.unsafeGetTensorImpl());
      call.node.outputs.push_back(found != slots_.end() ? found->second : add_slot(result));
      call.types.push_back(result.defined() ? TensorType::of(result) : TensorType());
      return at::Tensor();
    }));
  }
  lines_.emplace_back(std::move(call));
}

void Script::add_use(const at::Tensor& tensor, ValueId value) {
  const int slot = slot_of(tensor);
  lines_.emplace_back(Use{slot, value});
}

void Script::add_constant(const at::Tensor& tensor) {
  if (!slots_.contains(tensor.unsafeGetTensorImpl())) given_.push_back({add_slot(tensor), {}, copy_of(tensor)});
}

int Script::slot_of(const at::Tensor& tensor) {
  if (const auto found = slots_.find(tensor.unsafeGetTensorImpl()); found != slots_.end()) return found->second;
  const auto first = first_slots_.find(storage_of(tensor));
  if (first != first_slots_.end() && tensors_[first->second].dtype() == tensor.dtype()) {
    const int original = first->second;
    const int slot = add_slot(tensor);
    lines_.emplace_back(Alias{slot, original, TensorType::of(tensor)});
    return slot;
  }
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) return given_.emplace_back(add_slot(tensor), tensor).slot;
  const at::Tensor copy = tensor.dim() == 0 && tensor.is_cpu() ? tensor.detach().clone() : at::Tensor();
  return given_.emplace_back(add_slot(tensor), tensor.tensor_data(), copy).slot;
}

int Script::add_slot(const at::Tensor& tensor) {
  if (storage_of(tensor) != nullptr) first_slots_.try_emplace(storage_of(tensor), tensors_.size());
  tensors_.push_back(tensor);
  return slots_[tensor.unsafeGetTensorImpl()] = static_cast<int>(tensors_.size() - 1);
}

// LibTorch makes a tensor of a number without an operator, as for `x[i] = 1`. Nothing keeps such a tensor.
void Script::end_step_function() {
  for (auto& [slot, alias, copy] : given_) {
    if (copy.defined() && tensors_[slot].is_uniquely_owned()) alias.reset();
  }
}

// A given tensor that only the script still holds belonged to this microbatch, so the next has another.
const char* Script::finish() {
  if (first_.first_read) refuse("reads an activation");
  std::vector<at::Tensor> lasting;
  for (const auto& [slot, alias, copy] : given_) {
    if (alias.defined() && !alias.unsafeGetTensorImpl()->is_wrapped_number()) lasting.push_back(tensors_[slot]);
  }
  tensors_.clear();
  slots_.clear();
  first_slots_.clear();
  if (std::ranges::any_of(lasting, &at::Tensor::is_uniquely_owned))
    refuse("uses a tensor that no recorded operator made, as from_blob or a slice hook may give");
  return refusal_;
}

bool Script::replay(const detail::BoundMicrobatch& microbatch, StepContext& step, Recording& recording) const {
  if (refusal_ != nullptr || key_of(microbatch, step) != key_) return false;
  const c10::impl::ExcludeDispatchKeyGuard untraced(kTracerKey);
  const ModeGuard modes(false);
  Recording replayed{.rows = first_.rows,
                     .random = recording.random,
                     .graph = first_.graph,
                     .loss = first_.loss,
                     .weight = first_.weight,
                     .gpu_outputs = first_.gpu_outputs,
                     .latest_parameter = first_.latest_parameter,
                     .first_batch_norm = first_.first_batch_norm,
                     .first_synchronized_norm = first_.first_synchronized_norm};
  KnownValues known(replayed, step, microbatch.cuts, nullptr);
  Replay replay(*this, microbatch.cuts, known);
  try {
    TORCH_CHECK(std::ranges::all_of(lines_, [&](const auto& line) { return std::visit(replay, line); }) &&
                replayed.provenance_digest.value() == first_.provenance_digest.value());
    for (const ValueId value : pinned_) TORCH_CHECK(replayed.contents_of(value).is_same(first_.contents_of(value)));
    for (const auto& [loss, count] : first_.label_counts) {
      const Node& node = *replayed.graph.producer(loss);
      replayed.label_counts[loss] =
          count_labels(replayed.graph, node, [&](int input) { return replayed.contents_of(node.inputs[input]); });
    }
  } catch (const std::exception&) {
    // If the fault is the batch's, the recording will say so in the program's own terms.
    replay.undo();
    return false;
  }
  recording = std::move(replayed);
  return true;
}

}  // namespace pipewright
