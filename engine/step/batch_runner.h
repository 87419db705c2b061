// The runner takes a batch of microbatches through this rank's stages, by the schedule that the plan gives for it.
#pragma once

#include <map>
#include <tuple>
#include <vector>

#include "engine/parameters/parameter_store.h"
#include "engine/runtime/executor.h"
#include "engine/runtime/lru_cache.h"

namespace pipewright {

// A batch is ready once its microbatches have their executables.
struct ReadyBatch {
  std::vector<Microbatch> microbatches;
  std::map<int, at::Tensor> states;  // These are the buffers that the batch writes to, as they were before it.
};

class BatchRunner {
 public:
  explicit BatchRunner(const ParameterStore& store) : store_(store) {}

  // The call is collective. Without `backward` only the forwards run.
  BatchResults run(const ReadyBatch& batch, const Backward* backward, const OnComputed& on_computed);
  void forget_plan() { schedules_.clear(); }

 private:
  static constexpr size_t kMostSchedules = 64;
  static constexpr size_t kMostActions = 1'000'000;

  const std::vector<Action>& schedule_for(const std::vector<Link>& links, int microbatches, bool has_backward);

  const ParameterStore& store_;
  // The key is the links, the number of microbatches, and whether there is a backward.
  LruCache<std::tuple<std::vector<Link>, int, bool>, std::vector<Action>> schedules_{kMostSchedules, kMostActions};
};

}  // namespace pipewright
