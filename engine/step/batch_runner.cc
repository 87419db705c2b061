#include "engine/step/batch_runner.h"

#include "partitioner/expectations.h"
#include "scheduler/reductions.h"

namespace pipewright {

BatchResults BatchRunner::run(const ReadyBatch& batch, const Backward* backward, const OnComputed& on_computed) {
  std::vector<Action> actions = schedule_for(batch, backward != nullptr);
  if (backward != nullptr && backward->seeds_after_forwards) actions = pause_for_loss(std::move(actions));
  if (backward != nullptr && backward->reduces) {
    actions = add_reductions(actions, backward->gradients.count(), [&](int stage, int microbatch) {
      std::vector<int> buckets;
      for (const int parameter : batch.microbatches[microbatch].executable->stages[stage].trained)
        buckets.push_back(backward->gradients.bucket_of(parameter));
      return buckets;
    });
  }
  BatchResults results{{}, std::vector<NamedTensors>(batch.microbatches.size()), batch.states};
  execute(store_.pipeline_rank(), store_.mesh().job(), actions, batch.microbatches, backward, results, on_computed);
  return results;
}

const std::vector<Action>& BatchRunner::schedule_for(const ReadyBatch& batch, bool has_backward) {
  const std::tuple key(links_of(batch.microbatches), static_cast<int>(batch.microbatches.size()), has_backward);
  if (const std::vector<Action>* cached = schedules_.find(key)) return *cached;
  Schedule schedule = make_schedule(store_.plan().value(), std::get<0>(key), std::get<1>(key), has_backward);
  std::vector<Action>& own = schedule.ranks[store_.mesh().partition()];
  const size_t actions = own.size();
  return schedules_.insert(key, std::move(own), actions);
}

}  // namespace pipewright
