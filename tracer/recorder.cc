#include "tracer/recorder.h"

#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <cmath>

#include "pipewright/error.h"
#include "proto/limits.h"
#include "tracer/autocast.h"
#include "tracer/bindings.h"
#include "tracer/device_front.h"
#include "tracer/function_recorder.h"
#include "tracer/interception.h"
#include "tracer/label_count.h"
#include "tracer/operator_call.h"
#include "tracer/provenance.h"

namespace pipewright {
namespace {

using Reads = OperatorInfo::Reads;
using Role = OperatorInfo::Role;
using torch::jit::Stack;

// Returns whether two values come from the same operators on the same inputs, as far as `depth` operators back shows.
bool computed_alike(const Graph& graph, ValueId a, ValueId b, int depth) {
  if (a == b) return true;
  const Node* first = graph.producer(a);
  const Node* second = graph.producer(b);
  if (first == nullptr || second == nullptr) {
    return graph.values[a].source == graph.values[b].source && graph.values[a].index == graph.values[b].index;
  }
  const auto position = [](const Node* node, ValueId value) {
    return std::ranges::find(node->outputs, value) - node->outputs.begin();
  };
  return depth > 0 && first->signature == second->signature && !first->draw && first->writes.empty() &&
         position(first, a) == position(second, b) &&
         std::ranges::equal(first->inputs, second->inputs,
                            [&](ValueId x, ValueId y) { return computed_alike(graph, x, y, depth - 1); });
}

class Recorder final : public DeviceFront::Back {
 public:
  Recorder(const detail::Cuts& cuts, StepContext& step, const ReadValue& read, Recording& recording, Script* script)
      : step_(step),
        read_(read),
        recording_(recording),
        script_(script),
        front_(*this, step.device, !step.model->device().is_cpu(), step.is_for_gpu),
        known_(recording, step, cuts, script),
        bindings_(recording, step, known_),
        functions_(recording, step, bindings_, front_) {}

  Interceptor& interceptor() { return front_; }

  bool is_unknown(const at::Tensor& tensor) const override { return bindings_.is_unknown(tensor); }

  void call(const OperatorInfo& op, std::optional<Autocast> autocast, Stack& stack) override {
    const std::span<c10::IValue> arguments = op.arguments_in(stack);
    // Python hands a number over as a tensor. As a part of the graph, it is there for the rewrites to see.
    if (op.scalar_overload != nullptr && arguments[1].toTensor().unsafeGetTensorImpl()->is_wrapped_number() &&
        lacks_contents(arguments[0].toTensor())) {
      arguments[1] = arguments[1].toTensor().item();
      return call(OperatorInfo::named(op.name.c_str(), op.scalar_overload), autocast, stack);
    }
    const std::optional<int> draw = op.random ? std::optional(draws_++) : std::nullopt;
    if (op.role != Role::kEqual) add_checks(!is_attention_projection(arguments));
    functions_.before_operator();
    if (!prepare(op, arguments)) {
      if (is_training_norm(op, arguments)) note(recording_.first_batch_norm);
      return known_.run(op, draw, autocast, stack);
    }

    if (std::ssize(recording_.graph.nodes) >= proto::kMostOperators && !step_.is_unbounded) {
      throw Error(absl::StrCat("a step function may call up to ", proto::kMostOperators,
                               " operators on activations. Look for a loop that does not end, or shorten it."));
    }

    // Inference mode would make tensors that have no version counter. To the graph it is just no_grad.
    const bool grad_mode = at::GradMode::is_enabled();
    std::optional<c10::InferenceMode> ordinary;
    if (c10::InferenceMode::is_enabled()) ordinary.emplace(false);
    const at::AutoGradMode same_grad_mode(grad_mode);

    if (autocast && apply_autocast(op, *autocast, arguments, std::bind_front(&Recorder::cast, this))) autocast.reset();
    Stack results = record_call(op, draw, autocast, arguments);
    stack.resize(stack.size() - arguments.size());
    std::ranges::move(results, std::back_inserter(stack));
  }

  int add_hook(const Tensors& activations, GradientHook call, std::optional<int> group) {
    RequestedHook hook{{}, group.value_or(static_cast<int>(recording_.hooks.size())), std::move(call)};
    for (const at::Tensor& tensor : activations) {
      if (bindings_.is_stray(tensor)) refuse_stray(tensor, "register_hook was given");
      functions_.before_use(tensor);
      hook.values.push_back(bindings_.resolve(tensor).value);
      if (recording_.graph.producer(hook.values.back()) == nullptr || bindings_.in_backward())
        throw Error("a hook can be recorded only for the result of an operator of the forward. Hook a clone().");
    }
    return recording_.hooks.emplace_back(std::move(hook)).group;
  }

  void note_kept() { bindings_.note_kept(); }

  void finish(const StepOutput& output) {
    const auto resolve = [&](const at::Tensor& tensor) {
      if (bindings_.is_stray(tensor)) refuse_stray(tensor, "the step function returned");
      functions_.before_use(tensor);
      return bindings_.resolve(tensor).value;
    };
    add_checks(true);
    Graph& graph = recording_.graph;
    if (output.loss.defined()) {
      set_loss(resolve(output.loss), output.weight);
    } else if (step_.training && !step_.trains_outputs) {
      throw Error("the step function returned no loss. train_step needs one; eval_step and run do not.");
    }
    const at::AutoGradMode grad_mode(step_.trains_outputs && at::GradMode::is_enabled());
    for (const auto& [name, tensor] : output.tensors) {
      if (!tensor.defined()) throw Error(absl::StrCat("output '", name, "' is an undefined tensor. Leave it out."));
      graph.outputs[name] = resolve(tensor);
      if (!tensor.is_cpu()) recording_.gpu_outputs.insert(name);
      graph.structure.add(name).add(graph.outputs[name]);
    }
    bindings_.finish();
    for (const auto& [buffer, value] : graph.states) graph.structure.add(buffer).add(value);
    if (script_ != nullptr) script_->end_step_function();
    if (script_ != nullptr && !recording_.hooks.empty()) script_->refuse("registers a gradient hook");
    if (script_ != nullptr && known_.editions().any_was_addressed())
      script_->refuse("takes the contents of a tensor through a pointer, tolist() or numpy()");
  }

 private:
  void set_loss(ValueId loss, std::optional<double> weight) {
    Graph& graph = recording_.graph;
    if (step_.trains_outputs) {
      throw Error(
          "the step function returned a loss, and train_step was given one too. Return the terms as outputs, and add "
          "them up in the function that train_step was given.");
    }
    if (graph.type(loss).numel() != 1 || !at::isFloatingType(graph.type(loss).dtype)) {
      throw Error(absl::StrCat("the loss is ", graph.type(loss).to_string(),
                               ", not one floating-point number. Return its mean over the microbatch."));
    }
    if (weight && (!std::isfinite(*weight) || *weight < 0))
      throw Error(absl::StrCat("StepOutput::weight is ", *weight, ". Give the count that the loss is a mean over."));
    recording_.loss = loss;
    recording_.weight = weight;
    graph.loss_terms = {loss};
    if (graph.type(loss).requires_grad) graph.roots = {loss};
    graph.structure.add(loss);
    for (const Node& node : graph.nodes) {
      if (weight || node.op == nullptr || !node.op->counts_labels()) continue;
      // Labels that are activations are read only for a mean, which cannot do without their count.
      if (is_mean_over_labels(node) || recording_.provenance_of(node.inputs[1]) != nullptr)
        recording_.label_counts[node.outputs[0]] =
            count_labels(graph, node, [&](int i) { return read(node.inputs[i]); });
    }
  }

  // Replaces the arguments that need not be unknown by known ones. Returns whether any other is left.
  bool prepare(const OperatorInfo& op, std::span<c10::IValue> arguments) {
    const Reads reads = op.contents_read(arguments);
    bool unknown = false;
    for (int i = 0; i < std::ssize(arguments); ++i) {
      const auto visit = [&](const at::Tensor& tensor) {
        if (!tensor.defined() || !bindings_.is_unknown(tensor)) return tensor;
        if (bindings_.is_stray(tensor)) refuse_stray(tensor, op.name + " was given");
        if (op.shape_only_argument == i) return known_.zeros_like(tensor);
        functions_.before_use(tensor);
        const bool is_mask = tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte;
        const bool is_integer = c10::isIntegralType(tensor.scalar_type(), true);
        const bool needed = i > 0 && ((reads == Reads::kMasks && is_mask) || (reads == Reads::kIntegers && is_integer));
        // Integer tensors are often equal, so nothing is assumed of them.
        if (needed || (op.role == Role::kEqual && is_integer)) return read(bindings_.resolve(tensor).value);
        unknown = true;
        return tensor;
      };
      if (may_hold_tensors(arguments[i])) arguments[i] = map_tensors(arguments[i], visit);
    }
    return unknown;
  }

  // A known tensor is cast at once, and only once, however many layers take it.
  at::Tensor cast(const at::Tensor& tensor, at::ScalarType dtype) {
    static const OperatorInfo& to = OperatorInfo::named("aten::to", "dtype");
    Stack stack{tensor, dtype, /*non_blocking=*/false, /*copy=*/false, c10::IValue()};
    if (bindings_.is_unknown(tensor)) return record_operator(to, std::nullopt, std::nullopt, stack).front().toTensor();

    at::Tensor& result = known_casts_[{bindings_.resolve(tensor).value, dtype}];
    if (!result.defined()) {
      known_.run(to, std::nullopt, std::nullopt, stack);
      result = stack.front().toTensor();
    }
    return result;
  }

  Stack record_call(const OperatorInfo& op, std::optional<int> draw, std::optional<Autocast> autocast,
                    std::span<c10::IValue> arguments) {
    switch (op.role) {
      case Role::kRefused:
        // A module's to() gives each parameter its own data again if it has nothing to convert.
        if (op.builtin == "_has_compatible_shallow_copy_type" && arguments[0].is(arguments[1])) return {true};
        throw Error(absl::StrCat(op.public_name(),
                                 " replaces a tensor's memory, which cannot be recorded where an activation or a "
                                 "parameter takes part. Use copy_(), or make a new tensor."));
      case Role::kViewInPlace:
        return {change_view(op, arguments)};
      case Role::kAsStrided:
        return {as_strided(op, arguments)};
      case Role::kEqual:
        return {equal(op, arguments)};
      default:
        return record_operator(op, draw, autocast, arguments);
    }
  }

  Stack record_operator(const OperatorInfo& op, std::optional<int> draw, std::optional<Autocast> autocast,
                        std::span<c10::IValue> arguments) {
    OperatorCall call(op, arguments, draw, autocast, recording_, bindings_);
    if (is_training_norm(op, call.node().arguments)) {
      const bool spans_replicas = step_.has_replicas && SynchronizedNorms::active();
      if (spans_replicas) call.span_replicas();
      note(spans_replicas ? recording_.first_synchronized_norm : recording_.first_batch_norm);
    }
    if (op.counts_labels()) labels_.insert(labels_.end(), call.node().inputs.begin() + 1, call.node().inputs.end());
    if (script_ != nullptr && depends_on_contents(call.node(), call.operands())) {
      for (const ValueId input : std::span(call.node().inputs).subspan(1)) script_->pin(input);
    }
    const bool reads_all = op.contents_read(call.node().arguments) == Reads::kAll;
    std::shared_ptr<const Inferred> inferred = reads_all ? nullptr : step_.shapes.infer(call.node(), call.operands());
    if (inferred == nullptr) {
      call.fill_contents([&](ValueId value) { return read(value, call.node().inputs); });
      if (draw) recording_.random.seed_draw(*draw);
      Stack real;
      inferred = std::make_shared<Inferred>(ShapeInference::run(call.node(), call.operands(), real));
      const bool constant =
          std::ranges::none_of(flatten_tensors(real), [](const at::Tensor& t) { return t.requires_grad(); });
      if (constant && !call.writes()) return follow_read(call, std::move(real));
    }
    Stack results = call.finish(*inferred);
    functions_.after_operator(results);
    return results;
  }

  // The results of an operator that had to read its inputs are known, and come from rows on some axis.
  Stack follow_read(const OperatorCall& call, Stack results) {
    Tensors inputs;
    for (const Operand& operand : call.operands()) inputs.push_back(operand.contents);
    known_.follow(*call.node().op, call.node().bind(inputs), flatten_tensors(results));
    return results;
  }

  at::Tensor change_view(const OperatorInfo& op, std::span<c10::IValue> arguments) {
    at::Tensor self = arguments[0].toTensor();
    if (Placeholder::in(self) == nullptr) {
      throw Error(absl::StrCat(op.name,
                               " cannot be recorded on a parameter, a buffer, or a tensor that an activation "
                               "was written into. Use the form without the underscore."));
    }
    const std::string name = op.name.substr(0, op.name.size() - 1);
    const std::string overload = op.builtin == "transpose_" ? "int" : op.handle.schema().overload_name();
    const OperatorInfo& functional = OperatorInfo::named(name.c_str(), overload.c_str());
    const Stack results = record_call(functional, std::nullopt, std::nullopt, arguments);
    bindings_.rebind(self, bindings_.resolve(results[0].toTensor()));
    return self;
  }

  at::Tensor as_strided(const OperatorInfo& op, std::span<c10::IValue> arguments) {
    const at::Tensor& self = arguments[0].toTensor();
    Binding of = bindings_.resolve(self);
    of.detached |= !at::GradMode::is_enabled();
    const TensorType type{.dtype = self.scalar_type(),
                          .offset = arguments[3].isNone() ? self.storage_offset() : arguments[3].toInt(),
                          .sizes = arguments[1].toDimVector(),
                          .strides = arguments[2].toDimVector()};
    const TensorType through = TensorType::of(self);
    at::Tensor result = bindings_.add_placeholder(bindings_.view(of, type, &through), &op, self);
    functions_.after_operator({result});
    return result;
  }

  // LibTorch's own attention asks this of query, key and value, so it must not cost a forward pass.
  bool equal(const OperatorInfo& op, std::span<c10::IValue> arguments) {
    const at::Tensor a = arguments[0].toTensor();
    const at::Tensor b = arguments[1].toTensor();
    if (a.sizes() != b.sizes()) return false;
    OperatorCall call(op, arguments, std::nullopt, std::nullopt, recording_, bindings_);
    const ValueIds& inputs = call.node().inputs;
    constexpr int kDepth = 6;
    if (a.numel() == 0 || computed_alike(recording_.graph, inputs[0], inputs[1], kDepth)) return true;
    checks_.push_back(std::move(call));
    if (bindings_.in_backward()) add_checks(true);
    return false;
  }

  // nn::MultiheadAttention only asks in order to take a shortcut, so the answer false is always safe.
  bool is_attention_projection(std::span<const c10::IValue> arguments) const {
    if (checks_.empty() || arguments.empty() || !arguments[0].isTensor()) return false;
    const std::optional<int> parameter = step_.model->parameter_in(arguments[0].toTensor());
    return parameter && step_.model->parameters()[*parameter].name().ends_with("in_proj_weight");
  }

  void add_checks(bool needed) {
    if (needed) std::ranges::for_each(checks_, [](OperatorCall& call) { call.finish({}); });
    checks_.clear();
  }

  at::Tensor read(ValueId value, std::span<const ValueId> also_live = {}) {
    const Value& source = recording_.graph.values[value];
    if (source.source == Value::Source::kKnown) return recording_.known[source.index];
    if (bindings_.in_backward()) {
      throw Error(
          "a torch::autograd::Function's backward reads the contents of a gradient or an activation (item, "
          "nonzero, a boolean index), which cannot be recorded. Use torch::where or a product with a mask.");
    }
    if (!recording_.first_read) recording_.first_read = source.anchor;
    add_checks(true);
    std::vector<ValueId> live = bindings_.live_values();
    live.insert(live.end(), labels_.begin(), labels_.end());
    live.insert(live.end(), also_live.begin(), also_live.end());
    at::Tensor contents = read_(value, live);
    recording_.note_read(contents, value);
    if (contents.dim() > 0) known_.provenance().set(contents, {.spread = Spread::lost(), .read_from = {value}});
    return contents;
  }

  static bool is_training_norm(const OperatorInfo& op, std::span<const c10::IValue> arguments) {
    return op.builtin == "batch_norm" && !op.written(arguments).empty();
  }

  void note(std::optional<int>& first) const { first = first.value_or(recording_.latest_parameter); }

  StepContext& step_;
  const ReadValue& read_;
  Recording& recording_;
  Script* script_;
  DeviceFront front_;
  KnownValues known_;
  Bindings bindings_;
  FunctionRecorder functions_;
  int draws_ = 0;
  std::vector<OperatorCall> checks_;  // These are the calls of `equal` since the last other operator.
  std::vector<ValueId> labels_;
  absl::flat_hash_map<std::pair<ValueId, at::ScalarType>, at::Tensor> known_casts_;
};

thread_local Recorder* current_recorder = nullptr;

}  // namespace

void record(const detail::BoundMicrobatch& microbatch, StepContext& context, const ReadValue& read,
            Recording& recording, Script* script) {
  recording.rows = microbatch.rows;
  Recorder recorder(microbatch.cuts, context, read, recording, script);
  const absl::Cleanup leave = [&, outer = std::exchange(current_recorder, &recorder)] {
    current_recorder = outer;
    recorder.note_kept();
  };
  const StepOutput output = [&] {
    const Interception interception(recorder.interceptor());
    return microbatch.step();
  }();
  const c10::impl::ExcludeDispatchKeyGuard untraced(kTracerKey);
  recorder.finish(output);
}

int record_hook(const Tensors& activations, GradientHook hook, std::optional<int> group) {
  if (current_recorder == nullptr) refuse_stray(activations.front(), "register_hook was given");
  const c10::impl::ExcludeDispatchKeyGuard untraced(kTracerKey);
  return current_recorder->add_hook(activations, std::move(hook), group);
}

}  // namespace pipewright
