#include "engine/parameters/tape.h"

#include <ATen/ATen.h>
#include <absl/cleanup/cleanup.h>
#include <absl/container/flat_hash_set.h>

#include <ranges>

#include "tensors/modes.h"
#include "tensors/random.h"

namespace pipewright {

at::Tensor view_of(const c10::Storage& storage, const TensorType& type) {
  return at::empty({0}, type.dtype).set_(storage, type.offset, type.sizes, type.strides);
}

c10::Storage empty_storage(size_t bytes) { return at::empty({static_cast<int64_t>(bytes)}, at::kByte).storage(); }

int Tape::add_memory(size_t bytes) {
  bytes_.push_back(bytes);
  return static_cast<int>(bytes_.size() - 1);
}

Tape::Steps Tape::steps_to(int memory) const {
  absl::flat_hash_set<int> needed{memory};
  const auto is_needed = [&](int other) { return needed.contains(other); };
  Steps steps;
  for (const Step& step : std::views::reverse(steps_)) {
    if (std::ranges::none_of(step.results, is_needed) && std::ranges::none_of(step.written, is_needed)) continue;
    std::vector<int>& spent = steps.emplace_back(&step, std::vector<int>()).second;
    for (const int result : step.results) {
      if (needed.erase(result) == 0) spent.push_back(result);
    }
    for (const Operand& operand : step.operands) {
      if (operand.memory >= 0 && needed.insert(operand.memory).second) spent.push_back(operand.memory);
    }
    if (step.overwrites) needed.erase(step.written.front());
  }
  return steps;
}

c10::Storage Tape::replay(int memory) const {
  const Steps steps = steps_to(memory);
  const GeneratorGuard generator;
  const ModeGuard plain(false);
  const absl::Cleanup restore = [dtype = c10::get_default_dtype()] { c10::set_default_dtype(dtype); };
  Memories memories;
  for (const auto& [step, spent] : std::views::reverse(steps)) {
    run(*step, memories);
    for (const int other : spent) memories.erase(other);
  }
  return memories.at(memory);
}

void Tape::run(const Step& step, Memories& memories) const {
  if (step.overwrites) memories[step.written.front()] = empty_storage(bytes_[step.written.front()]);
  torch::jit::Stack stack;
  auto next = step.operands.begin();
  for (const c10::IValue& argument : step.arguments) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor&) {
      const Operand& operand = *next++;
      if (operand.memory >= 0) return view_of(memories.at(operand.memory), operand.type);
      const bool may_change = operand.snapshot.defined() && operand.snapshot.dim() > 0;
      return may_change ? operand.snapshot.clone() : operand.snapshot;
    }));
  }
  if (step.generator_state.defined())
    at::Generator(at::detail::getDefaultCPUGenerator()).set_state(step.generator_state);
  c10::set_default_dtype(step.default_dtype);
  step.op->handle.callBoxed(stack);
  for (size_t i = 0; const at::Tensor& result : flatten_tensors(stack)) {
    if (const int memory = step.results[i++]; memory >= 0) memories[memory] = result.storage();
  }
}

std::vector<at::Tensor> Tape::seeds(int memory) const {
  std::vector<at::Tensor> seeds;
  for (const auto& [step, spent] : steps_to(memory)) {
    if (step->generator_state.defined()) seeds.push_back(step->generator_state);
    for (const Operand& operand : step->operands) {
      if (operand.snapshot.defined()) seeds.push_back(operand.snapshot);
    }
  }
  return seeds;
}

}  // namespace pipewright
