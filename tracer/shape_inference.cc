#include "tracer/shape_inference.h"

#include <ATen/ATen.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <bit>

#include "pipewright/error.h"
#include "tensors/modes.h"
#include "tracer/autocast.h"

namespace pipewright {
namespace {

constexpr size_t kGenerationSize = 2048;

void add_argument(Digest& digest, const c10::IValue& argument) {
  if (argument.isInt()) {
    digest.add('i').add(argument.toInt());
  } else if (argument.isBool()) {
    digest.add('b').add(argument.toBool());
  } else if (argument.isDouble()) {
    digest.add('d').add(std::bit_cast<uint64_t>(argument.toDouble()));
  } else if (argument.isList()) {
    digest.add('l').add(argument.toListRef().size());
    for (const c10::IValue& element : argument.toListRef()) add_argument(digest, element);
  } else if (argument.isString() || argument.isComplexDouble() || argument.isDevice()) {
    digest.add(c10::str(argument));
  } else {
    digest.add(argument.isNone());
  }
}

// Returns a tensor with the operand's strides, at the start of a storage of its own.
at::Tensor scratch(const Operand& operand, at::Device device) {
  const TensorType& type = operand.type;
  const at::Tensor& contents = operand.contents;
  const bool special =
      contents.defined() && (contents.layout() != at::kStrided || contents.unsafeGetTensorImpl()->is_wrapped_number());
  if (special) return contents;

  at::Tensor tensor = at::empty_strided(type.sizes, type.strides, at::dtype(type.dtype).device(device));
  if (device.is_cpu()) {
    tensor.zero_();
    if (contents.defined()) {
      // Only an expanded tensor overlaps itself, and copy_ refuses to write to that.
      const at::Tensor target = without_repeats(tensor);
      at::Tensor source = contents.detach();
      for (int64_t axis = 0; axis < target.dim(); ++axis) source = source.narrow(axis, 0, target.size(axis));
      target.copy_(source);
    }
  }
  // Autograd tells which results are differentiable, but does not let a leaf be written to.
  if (type.requires_grad && !operand.written) tensor.set_requires_grad(true);
  return tensor;
}

Inferred::Result describe(const Node& node, const at::Tensor& tensor, const Tensors& inputs) {
  if (!tensor.defined()) return {};
  if (tensor.layout() != at::kStrided || tensor.is_quantized() || tensor.is_nested()) {
    throw Error(absl::StrCat(node.name(),
                             " makes a sparse, quantized or nested tensor from an activation, which cannot "
                             "be recorded. Keep activations dense."));
  }
  Inferred::Result result{.type = TensorType::of(tensor)};
  for (int i = 0; i < std::ssize(inputs) && !result.view_of; ++i) {
    if (!inputs[i].has_storage() || !tensor.is_alias_of(inputs[i])) continue;
    result.view_of = i;
    result.same = tensor.is_same(inputs[i]);
    result.reinterprets = tensor.dtype() != inputs[i].dtype() || tensor.is_conj() || tensor.is_neg();
  }
  if (!result.view_of) result.type->offset = 0;
  return result;
}

Inferred summarize(const Node& node, std::span<const Operand> operands, const Tensors& inputs,
                   const torch::jit::Stack& stack) {
  Inferred inferred;
  for (const c10::IValue& value : stack) {
    inferred.returns.push_back(map_tensors(value, [&](const at::Tensor& tensor) {
      const bool known = node.op->known_result == std::ssize(inferred.results);
      inferred.results.push_back(known ? Inferred::Result{.known = tensor} : describe(node, tensor, inputs));
      return at::Tensor();
    }));
  }
  for (int i = 0; i < std::ssize(operands); ++i) {
    if (inputs[i].sizes() != at::IntArrayRef(operands[i].type.sizes)) inferred.resized[i] = TensorType::of(inputs[i]);
  }
  return inferred;
}

Inferred run_on(at::Device device, const Node& node, std::span<const Operand> operands, torch::jit::Stack& stack) {
  const ModeGuard modes(node.grad_mode);
  Tensors inputs;
  for (const Operand& operand : operands) inputs.push_back(scratch(operand, device));
  stack = node.bind(inputs);
  for (c10::IValue& argument : stack) {
    if (argument.isDevice() && argument.toDevice().is_cpu()) argument = device;
  }
  const bool needs_autocast = (device.is_meta() ? call_on_meta_under : call_under)(node.autocast, *node.op, stack);
  Inferred inferred = summarize(node, operands, inputs, stack);
  inferred.needs_autocast = needs_autocast;
  return inferred;
}

}  // namespace

bool depends_on_contents(const Node& node, std::span<const Operand> operands) {
  const OperatorInfo::Reads reads = node.op->contents_read(node.arguments);
  if (reads != OperatorInfo::Reads::kMasks) return reads != OperatorInfo::Reads::kNothing;
  return std::ranges::any_of(operands.subspan(1), [](const Operand& operand) {
    return operand.type.dtype == at::kBool || operand.type.dtype == at::kByte;
  });
}

uint64_t signature_of(const Node& node, std::span<const Operand> operands) {
  Digest digest(node.op->digest);
  digest.add(node.grad_mode).add(node.autocast ? node.autocast->dtype : at::ScalarType::Undefined);
  digest.add(c10::get_default_dtype_as_scalartype());
  for (const c10::IValue& argument : node.arguments) add_argument(digest, argument);
  for (size_t i = 0; i < operands.size(); ++i) {
    const at::Tensor& contents = operands[i].contents;
    digest.add(node.slots[i].argument).add(node.slots[i].element);
    digest.add(contents.defined() && contents.unsafeGetTensorImpl()->is_wrapped_number());
    operands[i].type.add_to(digest);
  }
  return digest.value();
}

std::shared_ptr<const Inferred> ShapeInference::infer(const Node& node, std::span<const Operand> operands) {
  if (depends_on_contents(node, operands)) return work_out(node, operands);
  if (const auto found = young_.find(node.signature); found != young_.end()) return found->second;

  const auto found = old_.find(node.signature);
  std::shared_ptr<const Inferred> inferred = found != old_.end() ? found->second : work_out(node, operands);
  if (young_.size() == kGenerationSize) old_ = std::exchange(young_, {});
  if (inferred) young_[node.signature] = inferred;
  return inferred;
}

std::shared_ptr<const Inferred> ShapeInference::work_out(const Node& node, std::span<const Operand> operands) {
  for (const at::Device device : {at::Device(at::kMeta), at::Device(at::kCPU)}) {
    if (device.is_meta() && depends_on_contents(node, operands)) continue;
    real_runs_ += device.is_cpu() ? 1 : 0;
    try {
      torch::jit::Stack stack;
      return std::make_shared<Inferred>(run_on(device, node, operands, stack));
    } catch (const Error&) {
      throw;
    } catch (const std::exception&) {
      continue;
    }
  }
  return nullptr;
}

Inferred ShapeInference::run(const Node& node, std::span<const Operand> operands, torch::jit::Stack& stack) {
  return run_on(at::kCPU, node, operands, stack);
}

}  // namespace pipewright
