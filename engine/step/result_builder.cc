#include "engine/step/result_builder.h"

#include <ATen/ATen.h>

#include "engine/transport/collectives.h"

namespace pipewright {

void StepResultBuilder::share_tensors(const ReadyBatch& batch, BatchResults& results) {
  std::vector<Shared> shared;
  std::map<int, int> buffer_owners;
  for (size_t i = 0; i < batch.microbatches.size(); ++i) {
    const Executable& executable = *batch.microbatches[i].executable;
    const auto owner = [&](ValueId value) { return store_.placement().partition_of(executable.owner_of(value)); };
    for (const auto& [name, value] : executable.graph->outputs) {
      const at::Tensor copy = executable.graph->type(value).empty();
      if (owner(value) == store_.mesh().partition())
        copy.copy_(std::exchange(results.outputs[i].at(name), {}).to_dense());
      result_.tensors_[name].push_back(copy);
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
  result_.has_rows_ = !batch.microbatches.empty();
}

StepResultBuilder::Flags StepResultBuilder::share_loss(const BatchResults& results, Flags own) {
  const size_t pools = totals_.weights.size();
  std::vector<double> sums(pools);
  for (const auto& [pool, factor, value] : results.losses) sums[pool] += factor * value.item<double>();
  // With the flags there is always something to reduce, so no rank leaves a step that has failed on another.
  sums.push_back(own.clipped_by_user ? 1 : 0);
  sums.push_back(own.stop_requested ? 1 : 0);
  store_.mesh().job().world().all_reduce(at::from_blob(sums.data(), {std::ssize(sums)}, at::kDouble))();
  for (size_t pool = 0; pool < pools; ++pool) {
    if (totals_.weights[pool] > 0) result_.loss_ += sums[pool] / totals_.weights[pool];
    if (pool <= 1) result_.weight_ = totals_.weights[pool];
  }
  const Flags all{sums[pools] > 0, sums[pools + 1] > 0};
  result_.stop_requested_ = all.stop_requested;
  return all;
}

}  // namespace pipewright
