#include "tracer/bindings.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "pipewright/error.h"

namespace pipewright {
namespace {

at::Tensor autograd_root(const at::Tensor& tensor) { return tensor.is_view() ? at::Tensor(tensor._base()) : tensor; }

}  // namespace

void refuse_outside_trainable(const at::Tensor& tensor) {
  throw Error(absl::StrCat("a tensor that requires a gradient (", TensorType::of(tensor).to_string(),
                           ") comes from outside the wrapped module, so its gradient would be lost. Register it as a "
                           "parameter of that module and compute from it inside the step function, or detach() it."));
}

Bindings::Bindings(Recording& recording, StepContext& step, KnownValues& known)
    : recording_(recording),
      step_(step),
      known_(known),
      owner_(std::make_shared<PlaceholderOwner>(step.model)),
      uses_(step.model->parameters().size()) {
  for (const int buffer : step.buffers.states()) add_state(buffer);
}

bool Bindings::is_unknown(const at::Tensor& tensor) const {
  return lacks_contents(tensor) || step_.model->parameter_in(tensor) || memory_by_storage_.contains(storage_of(tensor));
}

bool Bindings::is_stray(const at::Tensor& tensor) const {
  if (!lacks_contents(tensor)) return false;
  const Placeholder* placeholder = Placeholder::in(tensor);
  if (placeholder == nullptr) return !step_.model->parameter_in(tensor);
  return placeholder->origin().owner != owner_ || handles_[placeholder->origin().handle].binding.memory < 0;
}

Binding Bindings::resolve(const at::Tensor& tensor) {
  if (const std::optional<int> handle = handle_of(tensor)) return resolve(*handle);
  if (const std::optional<int> parameter = step_.model->parameter_in(tensor)) return use_parameter(*parameter, tensor);
  return {add_known(tensor)};
}

Binding Bindings::resolve(int handle) {
  Handle& entry = handles_[handle];
  const Memory& memory = memories_[entry.binding.memory];
  if (memory.refusal != nullptr) throw Error(memory.refusal);
  if (entry.base_seen == memory.base || !entry.tensor.defined()) return entry.binding;

  const Binding fresh = view(entry.binding, TensorType::of(entry.tensor));
  if (!backward_start_ || handle >= backward_start_->handle) {
    entry.binding = fresh;
    entry.base_seen = memory.base;
  }
  return fresh;
}

Binding Bindings::resolve_base(const at::Tensor& tensor) {
  if (!is_unknown(tensor)) adopt(tensor);
  const std::optional<int> handle = handle_of(tensor);
  Binding binding = handle ? handles_[*handle].binding : resolve(tensor);
  const Memory& memory = memories_[binding.memory];
  const Value& base = recording_.graph.values[memory.base];
  if (memory.refusal != nullptr) throw Error(memory.refusal);
  if (base.source == Value::Source::kParameter) {
    throw Error(absl::StrCat("parameter '", step_.model->parameters()[base.index].name(),
                             "' is written to inside the step function. Change parameters between steps, through "
                             "local_parameters(), or make this one a buffer."));
  }
  if (backward_start_ && binding.memory < backward_start_->memory) {
    throw Error("a torch::autograd::Function's backward writes to a tensor that it did not make. Write to a clone().");
  }
  if (binding.reinterprets || tensor.scalar_type() != base.type.dtype || !base.type.dense()) {
    throw Error(
        "a write through an alias that is conjugated, broadcast or of another dtype cannot be recorded. Write "
        "to a clone().");
  }
  binding.value = memory.base;
  return binding;
}

Binding Bindings::view(Binding of, const TensorType& type, const TensorType* through) {
  of.value = memories_[of.memory].base;
  TensorType base = recording_.graph.type(of.value);
  if (of.detached && base.requires_grad) {
    base.requires_grad = false;
    of.value = add_view_node(OperatorInfo::named("aten::detach"), {{}}, of.value, base);
  }
  if (through != nullptr && through->same_view(base)) through = nullptr;
  if (type.same_view(base) && !of.reinterprets && through == nullptr) return of;
  if (of.reinterprets || type.dtype != base.dtype || !base.dense()) {
    throw Error(
        "an alias that is conjugated, broadcast or of another dtype is used after a write to its memory, or "
        "given to as_strided. Take it after the write, or clone() it.");
  }
  const int64_t offset = type.offset - base.offset;
  if (type.numel() > 0 &&
      (offset < 0 ||
       std::cmp_greater(at::detail::computeStorageNbytes(type.sizes, type.strides, 1, offset), base.numel()))) {
    throw Error(absl::StrCat("as_strided reaches outside the memory of its input, ", base.to_string(), "."));
  }
  const auto take = [&](TensorType part) {
    part.requires_grad = base.requires_grad;
    of.value = add_view_node(
        OperatorInfo::named("aten::as_strided"),
        {{}, at::IntArrayRef(part.sizes), at::IntArrayRef(part.strides), part.offset - base.offset}, of.value, part);
  };
  if (through != nullptr) take(*through);
  take(type);
  recording_.graph.nodes.back().reaches_through = through != nullptr;
  return of;
}

at::Tensor Bindings::add_placeholder(Binding binding, const OperatorInfo* op, const at::Tensor& alias) {
  if (binding.memory < 0) binding.memory = add_memory(binding.value);
  const Value& value = recording_.graph.values[binding.value];
  at::Tensor tensor = Placeholder::make(value.type, {owner_, static_cast<int>(handles_.size()), op, value.anchor});
  if (alias.defined() && !alias.is_inference()) {
    tensor.unsafeGetTensorImpl()->set_version_counter(alias.unsafeGetTensorImpl()->version_counter());
  }
  const int handle = add_handle(tensor, binding, memories_[binding.memory].base);
  if (value.type.requires_grad) marker_.mark(tensor, handle);
  return tensor;
}

void Bindings::advance(const at::Tensor& tensor, int memory, ValueId base) {
  const ValueId old_base = std::exchange(memories_[memory].base, base);
  if (!tensor.is_inference()) tensor.unsafeGetTensorImpl()->bump_version();
  if (recording_.graph.type(old_base).requires_grad || !recording_.graph.type(base).requires_grad) return;
  for (int i = memories_[memory].first_handle; i < std::ssize(handles_); ++i) {
    const auto& [alias, binding, base_seen] = handles_[i];
    // A real view needs no mark, because it asks its root whether it requires a gradient.
    if (binding.memory == memory && !binding.detached && alias.defined() && !alias.is_view()) marker_.mark(alias, i);
  }
}

void Bindings::rebind(const at::Tensor& tensor, Binding binding) {
  const int handle = handle_of(tensor).value();
  if (binding.memory < 0) binding.memory = add_memory(binding.value);
  Memory& memory = memories_[binding.memory];
  memory.first_handle = std::min(memory.first_handle, handle);
  handles_[handle].binding = binding;
  handles_[handle].base_seen = memory.base;

  const TensorType& type = recording_.graph.type(binding.value);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(at::IntArrayRef(type.sizes), at::IntArrayRef(type.strides),
                                                      type.offset);
  if (type.requires_grad) {
    marker_.mark(tensor, handle);
  } else if (tensor.requires_grad()) {
    tensor.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  }
}

const std::string* Bindings::buffer_name(int memory) const {
  const int buffer = memories_[memory].buffer;
  return buffer < 0 ? nullptr : &step_.model->buffers()[buffer].name();
}

std::optional<int> Bindings::handle_at(const torch::autograd::Edge& edge) const {
  if (const std::optional<int> marked = marker_.handle_at(edge)) return marked;
  for (const auto& [impl, handle] : handle_by_tensor_) {
    const at::Tensor& tensor = handles_[handle].tensor;
    if (tensor.defined() && tensor.is_view() && marker_.foreign_history(tensor) == edge.function.get()) return handle;
  }
  return std::nullopt;
}

void Bindings::enter_backward() {
  backward_start_ = {static_cast<int>(handles_.size()), static_cast<int>(memories_.size())};
}

void Bindings::leave_backward() {
  const Start start = std::exchange(backward_start_, std::nullopt).value();
  for (int i = start.handle; i < std::ssize(handles_); ++i) {
    handle_by_tensor_.erase(handles_[i].tensor.unsafeGetTensorImpl());
    handles_[i] = {};
  }
  absl::erase_if(memory_by_storage_, [&](const auto& entry) { return entry.second >= start.memory; });
}

std::vector<ValueId> Bindings::live_values() {
  while (unswept_ < std::ssize(handles_)) live_.push_back(unswept_++);
  std::erase_if(live_, [&](int handle) {
    at::Tensor& tensor = handles_[handle].tensor;
    const Placeholder* placeholder = Placeholder::in(tensor);
    // A shallow copy finds its memory through the placeholder that it was made from.
    if (placeholder != nullptr && !placeholder->was_copied() && tensor.is_uniquely_owned() && !has_hooks(tensor)) {
      tensor.reset();
    }
    return !tensor.defined();
  });

  std::vector<ValueId> values;
  for (const int handle : live_) {
    const Binding& binding = handles_[handle].binding;
    if (binding.value != kNoValue) values.push_back(binding.value);
    values.push_back(memories_[binding.memory].base);
  }
  for (const auto& [storage, memory] : memory_by_storage_) values.push_back(memories_[memory].base);
  return values;
}

void Bindings::finish() {
  for (const auto& [storage, index] : memory_by_storage_) {
    const Memory& memory = memories_[index];
    if (memory.buffer >= 0 && recording_.graph.producer(memory.base) != nullptr) {
      recording_.graph.states[memory.buffer] = memory.base;
    }
  }
  if (step_.training && marker_.hooks() > 0) note_hooks();
}

// Nothing tells when a hook was registered, so it is clear what it is a hook of only if the tensor never changed.
void Bindings::note_hooks() {
  size_t noted = 0;
  std::string place;
  for (const auto& [tensor, binding, base_seen] : handles_) {
    if (!tensor.defined()) continue;
    GradientHook hook = Placeholder::in(tensor) != nullptr ? registered_hooks(tensor) : nullptr;
    if (hook != nullptr && tensor._version() == 0 && !tensor.retains_grad()) {
      recording_.hooks.push_back({{binding.value}, static_cast<int>(recording_.hooks.size()), std::move(hook)});
      ++noted;
    } else if (has_hooks(tensor)) {
      place = " " + step_.model->describe_place(recording_.graph.values[memories_[binding.memory].base].anchor);
    }
  }
  if (noted == marker_.hooks()) return;
  throw Error(
      absl::StrCat("an activation", place,
                   " has a hook on its grad_fn, or has a hook and is written to, or retains its gradient, which "
                   "cannot be recorded. Call register_hook on a tensor that stays as it is, or use a "
                   "torch::autograd::Function."));
}

void Bindings::note_kept() {
  const auto note = [&](const at::Tensor& tensor, const Handle& handle) {
    const auto& [original, binding, base_seen] = handle;
    if (binding.memory < 0 || memories_[binding.memory].refusal != nullptr) return;
    const ValueId base = memories_[binding.memory].base;
    KeptTensor kept{decltype(KeptTensor::tensor)(tensor.getIntrusivePtr()), binding.value};
    if (base_seen != base) {
      if (binding.reinterprets) return;
      kept.value = base;
      kept.view = TensorType::of(tensor);
      kept.view->offset -= recording_.graph.type(base).offset;
    }
    recording_.kept.push_back(std::move(kept));
  };
  for (const Handle& handle : handles_) {
    if (!handle.tensor.defined() || handle.tensor.is_uniquely_owned()) continue;
    const Placeholder* placeholder = Placeholder::in(handle.tensor);
    // A real tensor that an activation was written into has lost its contents, unless it is a buffer.
    if (placeholder != nullptr ? !placeholder->is_shallow_copy() : !step_.model->buffer_in(handle.tensor))
      note(handle.tensor, handle);
  }
  for (const auto& weak : std::exchange(owner_->copies, {})) {
    if (auto copy = weak.lock()) {
      const at::Tensor tensor(std::move(copy));
      note(tensor, handles_[Placeholder::in(tensor)->origin().handle]);
    }
  }
}

int Bindings::add_memory(ValueId base) {
  memories_.push_back({base, static_cast<int>(handles_.size())});
  return static_cast<int>(memories_.size() - 1);
}

int Bindings::add_handle(const at::Tensor& tensor, Binding binding, ValueId base_seen) {
  handles_.push_back({tensor, binding, base_seen});
  return static_cast<int>(handles_.size() - 1);
}

std::optional<int> Bindings::handle_of(const at::Tensor& tensor) {
  const Placeholder* placeholder = Placeholder::in(tensor);
  if (placeholder != nullptr && !placeholder->is_shallow_copy()) return placeholder->origin().handle;
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (const auto found = handle_by_tensor_.find(impl); found != handle_by_tensor_.end()) return found->second;

  Binding binding;
  ValueId base_seen = kNoValue;
  if (placeholder != nullptr) {
    const Handle& original = handles_[placeholder->origin().handle];
    binding = original.binding;
    binding.detached = true;
    // Unless the original has changed since, its value will do, which matters for aliases that `view` cannot express.
    const bool same =
        binding.value != kNoValue && recording_.graph.type(binding.value).same_view(TensorType::of(tensor));
    if (same && (in_backward() || !recording_.graph.type(binding.value).requires_grad)) base_seen = original.base_seen;
  } else if (const auto found = memory_by_storage_.find(storage_of(tensor)); found != memory_by_storage_.end()) {
    binding.memory = found->second;
    binding.detached = autograd_root(tensor).unsafeGetTensorImpl() != memories_[found->second].root;
  } else {
    return std::nullopt;
  }
  return handle_by_tensor_[impl] = add_handle(tensor, binding, base_seen);
}

ValueId Bindings::add_known(const at::Tensor& tensor) {
  if (step_.training && at::GradMode::is_enabled() && tensor.requires_grad()) refuse_outside_trainable(tensor);
  return known_.value_of(tensor);
}

Binding Bindings::use_parameter(int parameter, const at::Tensor& tensor) {
  const at::Tensor& whole = step_.model->parameters()[parameter].tensor;
  const ValueId value =
      recording_.builder().add_source(Value::Source::kParameter, parameter, TensorType::of(whole), uses_[parameter]++);
  recording_.latest_parameter = parameter;
  const Binding binding{value, add_memory(value)};
  if (tensor.is_same(whole)) return binding;
  // The tensor is an alias that no recorded operator made, such as weight.data() or a view from before the step.
  if (step_.training && at::GradMode::is_enabled() && tensor.requires_grad()) refuse_outside_trainable(tensor);
  return view({value, binding.memory, true}, TensorType::of(tensor));
}

void Bindings::add_state(int buffer) {
  const at::Tensor& tensor = step_.model->buffers()[buffer].tensor;
  const int memory = add_memory(recording_.builder().add_source(Value::Source::kState, buffer, TensorType::of(tensor)));
  memories_[memory].buffer = buffer;
  memories_[memory].root = tensor.unsafeGetTensorImpl();
  memory_by_storage_[storage_of(tensor)] = memory;
}

void Bindings::adopt(const at::Tensor& tensor) {
  if (!tensor.has_storage()) throw Error("an activation is written into a sparse tensor. Use a dense one.");
  if (const std::optional<int> buffer = step_.model->buffer_in(tensor)) {
    const ModelTensors::Entry& entry = step_.model->buffers()[*buffer];
    if (!fills_storage(entry.tensor) || in_backward()) {
      throw Error(absl::StrCat("buffer '", entry.name(), "' is written to ",
                               in_backward() ? "in a backward. Write to it in the forward."
                                             : "but is a view of a larger tensor. Register a clone()."));
    }
    step_.buffers.make_state(*buffer);
    add_state(*buffer);
    return;
  }
  const auto elements = static_cast<int64_t>(tensor.storage().nbytes() / tensor.element_size());
  const at::Tensor root = autograd_root(tensor);
  const int memory = add_memory(add_known(fills_storage(tensor) ? tensor : tensor.as_strided({elements}, {1}, 0)));
  memories_[memory].root = root.unsafeGetTensorImpl();
  memory_by_storage_[storage_of(tensor)] = memory;
  handle_of(root);
  known_.editions().remove(tensor);
  forbid_access(tensor,
                absl::StrCat("a step function wrote an activation into this tensor (", TensorType::of(root).to_string(),
                             "), so it has no contents until that step has run. To share it among microbatches, "
                             "register it as a buffer or "
                             "return it in StepOutput::tensors; otherwise make it inside the step function."));
}

ValueId Bindings::add_view_node(const OperatorInfo& op, std::vector<c10::IValue> arguments, ValueId input,
                                TensorType type) {
  Node node{.op = &op, .arguments = std::move(arguments), .slots = {{0, -1}}, .inputs = {input}};
  node.grad_mode = true;
  node.is_view = true;
  const Operand operand{recording_.graph.type(input)};
  node.signature = signature_of(node, {&operand, 1});
  const std::optional<TensorType> output = std::move(type);
  return recording_.builder().add_node(std::move(node), {&output, 1}).outputs.front();
}

}  // namespace pipewright
