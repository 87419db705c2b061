#include "engine/runtime/interpreter.h"

#include <ATen/SequenceNumber.h>
#include <absl/strings/str_cat.h>

#include <algorithm>

#include "engine/device/rank_device.h"
#include "engine/runtime/kernel_call.h"
#include "engine/runtime/replay.h"
#include "engine/transport/job.h"
#include "pipewright/error.h"
#include "tensors/transfers.h"

namespace pipewright {

std::span<const ValueId> inputs_read(const Node& node, bool with_gradients) {
  return std::span(node.inputs).first(node.function && !with_gradients ? node.outputs.size() : node.inputs.size());
}

at::Tensor Interpreter::fetch(ValueId value) {
  if (const auto found = values_.find(value); found != values_.end()) return found->second;
  const Value& source = graph_.values[value];
  ABSL_CHECK(source.source != Value::Source::kNode) << "%" << value << " is used where it is not held";
  if (source.source != Value::Source::kKnown) return environment_.load(value);
  if (device_.is_cpu()) return known_[source.index];
  return values_[value] = upload(known_[source.index], device_);
}

void Interpreter::release_all_but(absl::FunctionRef<bool(ValueId)> is_kept) {
  absl::erase_if(values_, [&](const auto& entry) { return !is_kept(entry.first); });
}

void Interpreter::run(const Instruction& instruction, const OnRan& on_ran) {
  const Node& node = *instruction.node;
  const bool tracked = at::GradMode::is_enabled();
  const InputSet direct = tracked ? instruction.direct : InputSet();
  Tensors inputs;
  for (const ValueId input : inputs_read(node, tracked))
    inputs.push_back(direct.any() && direct[inputs.size()] ? environment_.load_direct(input) : fetch(input));
  // The values are released first, so that an operator which writes in place may find itself the only owner.
  for (const ValueId value : instruction.last_uses) release(value);

  std::vector<const c10::StorageImpl*> read;
  if (on_ran) std::ranges::transform(inputs, std::back_inserter(read), storage_of);
  const uint64_t first_autograd_node = at::sequence_number::peek();
  Tensors outputs = call(node, std::move(inputs), direct);
  if (on_ran) on_ran({instruction, read, outputs, first_autograd_node});
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    const ValueId output = node.outputs[i];
    if (output != kNoValue && std::ranges::count(instruction.last_uses, output) == 0)
      bind(output, std::move(outputs[i]));
  }
}

void Interpreter::add_live_rows(const Node& node, const LiveRows& live, Kernel::Call& call) {
  const auto on_device = [&](const absl::flat_hash_map<ValueId, at::Tensor>& from, ValueId value) {
    const auto found = from.find(value);
    if (found == from.end()) return at::Tensor();
    at::Tensor& rows = uploaded_rows_[found->second.unsafeGetTensorImpl()];
    return rows.defined() ? rows : rows = upload(found->second, device_);
  };
  for (size_t i = 0; const ValueId value : node.kernel->live_rows_of)
    call.live_rows[i++] = on_device(live.lists, value);
  if (node.kernel->takes_row_flags) call.is_live = on_device(live.flags, node.result());
  if (node.kernel->takes_mask_form && live.mask_forms.contains(node.result()))
    call.mask_form = live.mask_forms.at(node.result());
}

Tensors Interpreter::call(const Node& node, Tensors inputs, InputSet direct) try {
  if (!node.kernel) return replay(graph_, node, std::move(inputs), random_, environment_.hooks());
  Kernel::Call call{.random = random_,
                    .sum_over_replicas = node.spans_replicas ? environment_.sum_over_replicas() : nullptr,
                    .peers = environment_.peers()};
  call.live_rows.resize(node.kernel->live_rows_of.size());
  if (const LiveRows* live = environment_.live_rows()) add_live_rows(node, *live, call);
  return run_kernel(graph_, node, std::move(inputs), std::move(call), direct,
                    [this, &node](int input, Gradient gradient) {
                      environment_.take_gradient(node.inputs[input], std::move(gradient));
                    });
} catch (const std::exception&) {
  throw Error(absl::StrCat(node.recorded_name(), ", ", model_.describe_place(graph_.anchor(node)), ": ",
                           message_of(std::current_exception())));
}

}  // namespace pipewright
