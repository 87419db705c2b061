// This file implements `deferred`. Every operator runs for real, so generators advance as they would and any code
// works. But a large result is handed to the program as a deferred tensor, and its memory is dropped once the next
// operator has run.
#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include "engine/parameters/tape.h"
#include "pipewright/deferred.h"
#include "pipewright/error.h"
#include "tensors/deferred.h"
#include "tracer/interception.h"
#include "tracer/placeholder.h"

namespace pipewright {
namespace {

// Smaller tensors stay as they are, so that code may fill them through pointers, as torch::tensor does.
constexpr size_t kFewestBytes = 1 << 16;

struct OnTape final : Source {
  OnTape(std::shared_ptr<const Tape> tape, int memory) : tape(std::move(tape)), memory(memory) {}

  at::Tensor read(const TensorType& type) const override { return view_of(tape->replay(memory), type); }
  std::vector<at::Tensor> seeds() const override { return tape->seeds(memory); }

  std::shared_ptr<const Tape> tape;
  int memory;
};

bool ignores_old_contents(const OperatorInfo& op) {
  static const auto& names =
      *new absl::flat_hash_set<std::string_view>{"copy_", "fill_", "normal_", "uniform_", "zero_"};
  return names.contains(op.builtin);
}

class Construction final : public Interceptor {
 public:
  void intercept(const OperatorInfo& op, torch::jit::Stack& stack) override {
    if (op.builtin == "_has_compatible_shallow_copy_type") return op.handle.callBoxed(stack);
    const std::span<c10::IValue> arguments = op.arguments_in(stack);
    const Tensors given = flatten_tensors(arguments);
    const bool touches_deferred =
        std::ranges::any_of(given, [](const at::Tensor& t) { return source_of(t) != nullptr; });
    const bool reshapes = op.role == OperatorInfo::Role::kRefused || op.role == OperatorInfo::Role::kViewInPlace;
    if (reshapes && !touches_deferred) return op.handle.callBoxed(stack);
    if (op.builtin == "set_") {
      throw Error(
          absl::StrCat(op.name, " replaces the memory of a tensor inside `deferred`. Use set_data() or copy_()."));
    }

    Tape::Step step = begin_step(op, arguments);
    Tape::Memories memories;
    Tensors real;
    for (const Tape::Operand& operand : step.operands)
      real.push_back(stand_in(step, operand, given[real.size()], memories));
    latest_.clear();
    for (size_t i = 0; c10::IValue& argument : arguments) {
      argument = map_tensors(argument, [&](const at::Tensor&) { return real[i++]; });
    }
    op.handle.callBoxed(stack);

    for (c10::IValue& value : op.results_in(stack)) {
      value =
          map_tensors(value, [&](const at::Tensor& result) { return hand_out(result, given, real, step, memories); });
    }
    for (size_t i = 0; i < given.size(); ++i) {
      const int memory = step.operands[i].memory;
      if (memory < 0 || TensorType::of(real[i]).same_view(step.operands[i].type)) continue;
      if (real[i].storage().nbytes() != tape_->bytes_of(memory)) {
        throw Error(absl::StrCat(op.name, " resizes a tensor inside `deferred`. Make it with its final size."));
      }
      given[i].unsafeGetTensorImpl()->set_sizes_and_strides(real[i].sizes(), real[i].strides(),
                                                            real[i].storage_offset());
    }
    const bool makes_memory = std::ranges::any_of(step.results, [](int memory) { return memory >= 0; });
    if (makes_memory || !step.written.empty()) tape_->add_step(std::move(step));
    latest_ = std::move(memories);
  }

  // Fills every deferred tensor except the parameters. Aliases stay aliases.
  void finish(const torch::nn::Module* module) {
    latest_.clear();
    std::vector<at::Tensor> tensors;
    absl::flat_hash_set<const Source*> kept;
    if (module != nullptr) {
      tensors = module->buffers();
      for (const at::Tensor& parameter : module->parameters()) {
        tensors.push_back(parameter);
        if (is_whole(parameter)) kept.insert(source_of(parameter));
      }
    }
    for (const auto& weak : made_) {
      if (auto alive = weak.lock(); alive.defined()) tensors.emplace_back(std::move(alive));
    }
    for (const at::Tensor& tensor : tensors) {
      if (tensor.requires_grad() && is_whole(tensor)) kept.insert(source_of(tensor));
    }
    Tape::Memories filled;
    for (const at::Tensor& tensor : tensors) {
      const int memory = memory_of(tensor);
      if (memory < 0 || kept.contains(source_of(tensor))) continue;
      if (!filled.contains(memory)) filled[memory] = tape_->replay(memory);
      restore_contents(tensor, view_of(filled[memory], TensorType::of(tensor)));
    }
  }

 private:
  int memory_of(const at::Tensor& tensor) const {
    const auto* source = dynamic_cast<const OnTape*>(source_of(tensor));
    return source != nullptr && source->tape == tape_ ? source->memory : -1;
  }

  bool is_whole(const at::Tensor& tensor) const {
    const int memory = memory_of(tensor);
    return memory >= 0 && tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tape_->bytes_of(memory);
  }

  Tape::Step begin_step(const OperatorInfo& op, std::span<const c10::IValue> arguments) const {
    Tape::Step step{.op = &op, .default_dtype = c10::get_default_dtype()};
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::span<const int> written = op.written(arguments);
    for (int i = 0; i < std::ssize(arguments); ++i) {
      if (arguments[i].isGenerator()) generator = arguments[i].toGenerator();
      step.arguments.push_back(
          arguments[i].isGenerator() ? c10::IValue() : map_tensors(arguments[i], [&](const at::Tensor& tensor) {
            Tape::Operand& operand = step.operands.emplace_back();
            if (!tensor.defined()) return tensor;
            operand = {TensorType::of(tensor), memory_of(tensor)};
            if (operand.memory >= 0 && std::ranges::count(written, i) > 0) {
              step.written.push_back(operand.memory);
              step.overwrites = ignores_old_contents(op) && is_whole(tensor);
            }
            if (operand.memory < 0 && lacks_contents(tensor)) refuse_stray(tensor, op.name + " was given");
            if (operand.memory < 0)
              operand.snapshot = tensor.unsafeGetTensorImpl()->is_wrapped_number() ? tensor : tensor.detach().clone();
            return at::Tensor();
          }));
    }
    step.overwrites =
        step.overwrites && std::ranges::count(step.operands, step.written.front(), &Tape::Operand::memory) == 1;
    if (op.random) step.generator_state = generator.get_state();
    return step;
  }

  // Returns what the operator gets in place of `tensor`.
  at::Tensor stand_in(const Tape::Step& step, const Tape::Operand& operand, const at::Tensor& tensor,
                      Tape::Memories& memories) const {
    const int memory = operand.memory;
    if (memory < 0) return tensor;
    if (!memories.contains(memory)) {
      const bool overwritten = step.overwrites && memory == step.written.front();
      memories[memory] = latest_.contains(memory) ? latest_.at(memory)
                         : overwritten            ? empty_storage(tape_->bytes_of(memory))
                                                  : tape_->replay(memory);
    }
    return view_of(memories[memory], operand.type);
  }

  // Returns what the program gets in place of `result`.
  at::Tensor hand_out(const at::Tensor& result, const Tensors& given, const Tensors& real, Tape::Step& step,
                      Tape::Memories& memories) {
    int& memory = step.results.emplace_back(-1);
    if (!result.defined() || !result.has_storage() || !result.is_cpu()) return result;
    for (size_t i = 0; i < given.size(); ++i) {
      if (!real[i].defined() || !result.is_alias_of(real[i])) continue;
      if (result.is_same(real[i])) return given[i];
      return step.operands[i].memory < 0 ? result : track(result, given[i].storage());
    }
    if (result.storage().nbytes() < kFewestBytes || result.is_conj() || result.is_neg()) return result;
    memory = tape_->add_memory(result.storage().nbytes());
    memories[memory] = result.storage();
    return track(result, deferred_storage(std::make_shared<OnTape>(tape_, memory)));
  }

  at::Tensor track(const at::Tensor& like, const c10::Storage& storage) {
    at::Tensor tensor = without_contents(TensorType::of(like), storage);
    made_.emplace_back(tensor.getIntrusivePtr());
    return tensor;
  }

  std::shared_ptr<Tape> tape_ = std::make_shared<Tape>();
  Tape::Memories latest_;  // The next operator is likely to want these memories of the latest one.
  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> made_;
};

}  // namespace

void detail::construct_deferred(const std::function<const torch::nn::Module*()>& make) {
  if (Interception::active())
    throw Error(
        "`deferred` was called inside another, or inside a step function. Call it once, around the whole model.");
  Construction construction;
  const torch::nn::Module* module = [&] {
    const Interception interception(construction);
    return make();
  }();
  construction.finish(module);
}

}  // namespace pipewright
