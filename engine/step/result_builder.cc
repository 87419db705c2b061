#include "engine/step/result_builder.h"

#include <ATen/ATen.h>

#include "engine/parameters/gathers.h"
#include "engine/step/kept_tensors.h"
#include "engine/transport/collectives.h"
#include "tensors/transfers.h"

namespace pipewright {

void StepResultBuilder::share_tensors(const ReadyBatch& batch, BatchResults& results) {
  std::vector<Shared> shared;
  std::vector<std::tuple<const Microbatch*, std::string, at::Tensor>> kept;
  std::map<int, int> buffer_owners;
  for (size_t i = 0; i < batch.microbatches.size(); ++i) {
    const Executable& executable = *batch.microbatches[i].executable;
    const auto owner = [&](ValueId value) { return store_.placement().partition_of(executable.owner_of(value)); };
    for (const auto& [name, value] : executable.graph->outputs) {
      const at::Tensor copy = executable.graph->type(value).empty();
      if (owner(value) == store_.mesh().partition())
        copy.copy_(std::exchange(results.outputs[i].at(name), {}).to_dense());
      is_kept_output(name) ? kept.push_back({&batch.microbatches[i], name, copy})
                           : result_.tensors_[name].push_back(copy);
      shared.push_back({copy, owner(value)});
    }
    for (const auto& [buffer, value] : executable.graph->states) buffer_owners[buffer] = owner(value);
  }
  for (const auto& [buffer, owner] : buffer_owners) {
    const at::Tensor& tensor = store_.tensors()->buffers()[buffer].tensor;
    if (owner == store_.mesh().partition()) tensor.copy_(results.states.at(buffer));
    shared.push_back({tensor, owner});
  }
  broadcast_all(store_.mesh().pipeline(), shared);
  // A program that stays on the CPU gets all of them there, also those that were filled for a hook.
  const auto device = store_.tensors()->device().is_cpu() ? std::optional<at::Device>(at::kCPU) : std::nullopt;
  for (const auto& [microbatch, name, contents] : kept)
    fill_kept(microbatch->kept, name, microbatch->graph->type(microbatch->graph->outputs.at(name)), contents, device);
  std::set<std::string> on_gpu;
  for (const Microbatch& microbatch : batch.microbatches)
    on_gpu.insert(microbatch.gpu_outputs.begin(), microbatch.gpu_outputs.end());
  const bool has_all_rows = store_.mesh().hides_replicas() && store_.mesh().layout().replicas() > 1;
  if (has_all_rows) {
    result_.tensors_ = gather_outputs(store_.mesh().replicas(), result_.tensors_);
    // A replica may have had no rows, but the first always has some.
    std::string flags;
    for (const auto& [name, parts] : result_.tensors_) flags += on_gpu.contains(name) ? '1' : '0';
    if (!flags.empty()) flags = broadcast(store_.mesh().replicas(), flags, 0);
    for (size_t i = 0; const auto& [name, parts] : result_.tensors_) {
      if (flags[i++] == '1') on_gpu.insert(name);
    }
  }
  for (auto& [name, parts] : result_.tensors_) {
    if (!on_gpu.contains(name)) continue;
    for (at::Tensor& part : parts) part = upload(part, store_.mesh().device().get());
  }
  result_.has_rows_ = has_all_rows ? totals_.microbatches > 0 : !batch.microbatches.empty();
}

StepResultBuilder::Flags StepResultBuilder::share_loss(const BatchLoss& loss, Flags own) {
  // There is always something to reduce, so no rank leaves a step that has failed on another.
  std::array sums{store_.mesh().tensor_rank() == 0 ? loss.share_of_loss() : 0, own.misuse.read ? 1.0 : 0,
                  own.misuse.clipped ? 1.0 : 0, own.stop_requested ? 1.0 : 0};
  store_.mesh().job().world().all_reduce(at::from_blob(sums.data(), {std::ssize(sums)}, at::kDouble))();
  result_.loss_ = sums[0];
  for (const Part& part : totals_.parts) result_.weight_ += part.items;
  const Flags all{{sums[1] > 0, sums[2] > 0}, sums[3] > 0};
  result_.stop_requested_ = all.stop_requested;
  return all;
}

}  // namespace pipewright
