#include "engine/loss/backward_habits.h"

#include <ATen/ATen.h>
#include <absl/container/flat_hash_map.h>
#include <absl/strings/strip.h>

#include "ir/operators.h"

namespace pipewright {

std::vector<InputGradient> input_gradients_of(const Recording& recording, const RecordedFunction& function) {
  // This holds the values that depend on an incoming gradient.
  absl::flat_hash_map<ValueId, InputGradient> flowing;
  for (const ValueId gradient : function.output_gradients) flowing[gradient] = {};
  const auto is_zero = [&](ValueId value) {
    const at::Tensor contents = recording.contents_of(value);
    return contents.defined() && !contents.to_dense().any().item<bool>();
  };

  for (const Node& node : function.backward) {
    const std::string_view name = absl::StripSuffix(node.op->builtin, "_");
    InputGradient result;
    int count = 0;
    for (const ValueId input : node.inputs) {
      const auto found = flowing.find(input);
      if (found == flowing.end()) continue;
      ++count;
      result.scales &= found->second.scales;
      result.has_constant |= found->second.has_constant;
    }
    if (count == 0) continue;
    if (name == "add" || name == "sub") {
      result.has_constant |= node.inputs.size() == 1 || std::ranges::any_of(node.inputs, [&](ValueId input) {
                               return !flowing.contains(input) && !is_zero(input);
                             });
    }
    const bool bends = node.op->handle.hasTag(at::Tag::pointwise) && !name.ends_with("backward") &&
                       node.op->definition->linearity == Linearity::kNone;
    result.scales &= !bends && !result.has_constant;
    for (const ValueId output : node.outputs) flowing[output] = result;
  }

  std::vector<InputGradient> gradients;
  for (const ValueId gradient : function.input_gradients) {
    const auto found = flowing.find(gradient);
    const InputGradient constant{recording.contents_of(gradient).defined(), /*scales=*/false, /*has_constant=*/true};
    gradients.push_back(found != flowing.end() ? found->second : is_zero(gradient) ? InputGradient() : constant);
  }
  return gradients;
}

}  // namespace pipewright
