#include "tracer/device_front.h"

#include <list>

#include "ir/graph.h"
#include "tensors/device_label.h"
#include "tensors/modes.h"

namespace pipewright {
namespace {

using torch::jit::Stack;

thread_local const DeviceFront* current = nullptr;

bool is_transfer(const OperatorInfo& op) { return op.builtin == "to" || op.builtin == "type_as"; }

bool gives_alias(const OperatorInfo& op) {
  return std::ranges::any_of(op.handle.schema().returns(), [](const auto& result) { return result.alias_info(); });
}

bool is_among(const Tensors& tensors, const at::Tensor& tensor) {
  return std::ranges::any_of(tensors, [&](const at::Tensor& other) { return other.is_same(tensor); });
}

}  // namespace

// This says where a call's arguments are, as the program sees them.
struct DeviceFront::Whereabouts {
  Tensors labelled;
  bool takes_gpu_tensor = false;
  bool gives_gpu_tensor = false;
  bool needs_host = false;
  bool needs_gpu = false;
};

DeviceFront::DeviceFront(Back& back, at::Device device, bool module_is_on_gpu, bool is_for_gpu)
    : outer_(std::exchange(current, this)),
      back_(back),
      device_(device),
      module_is_on_gpu_(module_is_on_gpu),
      has_gpu_rules_(is_for_gpu || !device.is_cpu()),
      first_autocast_(autocast_dtype(device.type())) {}

DeviceFront::~DeviceFront() { current = outer_; }

std::optional<at::DeviceType> DeviceFront::twin_of_cpu() {
  if (current == nullptr || current->device_.is_cpu() || current->module_is_on_gpu_) return std::nullopt;
  return current->device_.type();
}

void DeviceFront::intercept(const OperatorInfo& op, Stack& stack) {
  const Whereabouts where = device_.is_cpu() ? Whereabouts() : whereabouts_of(op, op.arguments_in(stack));
  const std::optional<Autocast> autocast = autocast_for(where.takes_gpu_tensor);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  if (!where.takes_gpu_tensor && !where.gives_gpu_tensor) return back_.call(op, autocast, stack);

  const std::list<Unlabelled> unlabelled(where.labelled.begin(), where.labelled.end());
  if (where.needs_host) return call_on_host(op, autocast, where, stack);
  // The CPU's kernel may lack a dtype that the GPU's has, as histc lacks the integers.
  if (const Stack untouched = stack; !where.needs_gpu) {
    try {
      return call_on_host(op, autocast, where, stack);
    } catch (const c10::NotImplementedError&) {
      stack = untouched;
    }
  }
  call_on_gpu(op, autocast, where, stack);
}

void DeviceFront::call_on_gpu(const OperatorInfo& op, std::optional<Autocast> autocast, const Whereabouts& where,
                              Stack& stack) {
  move(op.arguments_in(stack), device_, [&](const at::Tensor& tensor) { return is_among(where.labelled, tensor); });
  back_.call(op, autocast, stack);
  // Python's torch.tensor() passes the dispatcher by, and hands its result to this operator.
  if (op.builtin == "lift_fresh")
    set_label((stack.back() = copy(stack.back().toTensor(), at::kCPU)).toTensor(), device_);
}

// A program that stays on the CPU may name either device to autocast, and both start alike. So the one that it has
// changed counts.
std::optional<Autocast> DeviceFront::autocast_for(bool takes_gpu_tensor) const {
  std::optional<at::ScalarType> dtype = autocast_dtype(device_.type());
  if (!takes_gpu_tensor && (module_is_on_gpu_ || dtype == first_autocast_)) dtype = autocast_dtype(at::kCPU);
  return dtype ? std::optional(Autocast{*dtype, has_gpu_rules_}) : std::nullopt;
}

DeviceFront::Whereabouts DeviceFront::whereabouts_of(const OperatorInfo& op,
                                                     std::span<const c10::IValue> arguments) const {
  Whereabouts where;
  std::optional<at::Device> asked;
  for (int i = 0; i < std::ssize(arguments); ++i) {
    if (arguments[i].isDevice()) asked = arguments[i].toDevice();
    if (arguments[i].isGenerator()) where.needs_gpu |= !arguments[i].toGenerator().device().is_cpu();
    if (!may_hold_tensors(arguments[i])) continue;
    const bool is_written = std::ranges::count(op.written(arguments), i) > 0;
    const bool is_pattern = i == 1 && op.shape_only_argument == i;
    for (const at::Tensor& tensor : flatten_tensors(arguments.subspan(i, 1))) {
      if (!tensor.defined()) continue;
      if (is_pattern && is_transfer(op)) asked = tensor.device();
      where.needs_host |= back_.is_unknown(tensor);
      if (tensor.device().type() != device_.type()) continue;
      where.takes_gpu_tensor |= !is_pattern;
      if (has_label(tensor) && !tensor.storage().device().is_cpu()) honour_label(tensor);
      if (has_label(tensor)) where.labelled.push_back(tensor);
      // A single number comes to the host, so that what is computed from it may stay there. A view of it cannot.
      const bool stays = is_on_gpu(tensor) && (tensor.dim() > 0 || gives_alias(op));
      (has_label(tensor) ? where.needs_host : where.needs_gpu) |= is_written || stays;
    }
  }
  where.needs_gpu |= !op.handle.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
  where.gives_gpu_tensor = asked ? asked->type() == device_.type() : where.takes_gpu_tensor;
  return where;
}

void DeviceFront::call_on_host(const OperatorInfo& op, std::optional<Autocast> autocast, const Whereabouts& where,
                               Stack& stack) {
  const std::span<c10::IValue> arguments = op.arguments_in(stack);
  const auto is_unknown = [&](const at::Tensor& tensor) { return tensor.defined() && back_.is_unknown(tensor); };
  // The recorder takes a snapshot of what meets an activation, wherever it is.
  if (std::ranges::none_of(flatten_tensors(arguments), is_unknown)) move(arguments, at::kCPU, is_on_gpu);
  for (c10::IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().type() == device_.type()) argument = at::Device(at::kCPU);
  }
  const Tensors given = flatten_tensors(arguments);
  back_.call(op, autocast, stack);

  for (int position = 0; c10::IValue& value : op.results_in(stack)) {
    const bool stays_on_host = !where.gives_gpu_tensor || op.known_result == position++;
    value = map_tensors(value, [&](at::Tensor result) {
      if (!result.defined() || !result.is_cpu() || result.layout() != at::kStrided) return result;
      // A transfer makes a copy. So must an operator that hands out memory which cannot be moved to a GPU later.
      const bool is_given = is_among(given, result);
      if (is_given && (!is_transfer(op) || is_among(where.labelled, result) != stays_on_host)) return result;
      if (is_given || (!lacks_contents(result) && result.storage().allocator() == nullptr))
        result = copy(result, at::kCPU);
      if (!stays_on_host) set_label(result, device_);
      return result;
    });
  }
}

void DeviceFront::move(std::span<c10::IValue> arguments, at::Device device,
                       absl::FunctionRef<bool(const at::Tensor&)> chosen) {
  for (c10::IValue& argument : arguments) {
    if (!may_hold_tensors(argument)) continue;
    argument = map_tensors(argument, [&](const at::Tensor& tensor) {
      return tensor.defined() && chosen(tensor) ? copy(tensor, device) : tensor;
    });
  }
}

at::Tensor DeviceFront::copy(const at::Tensor& tensor, at::Device device) {
  static const OperatorInfo& to = OperatorInfo::named("aten::to", "device");
  Stack stack{tensor, device, tensor.scalar_type(), /*non_blocking=*/false, /*copy=*/true, c10::IValue()};
  back_.call(to, std::nullopt, stack);
  return std::move(stack.back()).toTensor();
}

}  // namespace pipewright
