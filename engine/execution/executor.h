// Runs one rank's share of any schedule.
#pragma once

#include <span>
#include <vector>

#include "engine/execution/microbatch.h"
#include "engine/transport/group.h"
#include "engine/update/gradient_buckets.h"
#include "partitioner/placement.h"
#include "scheduler/schedule.h"
#include "tracer/model_tensors.h"

namespace pipewright {

// One rank's part of a model. Its rank in either group is its partition.
struct Site {
  const ModelTensors& model;
  const Placement& placement;
  Group& pipeline;
  at::Device device;
  Group& links;  // the pipeline, for tensors on that device
};

struct Backward {
  GradientBuckets& gradients;
  std::vector<double> pool_scales;  // one over each pool's total weight
};

// The links that any of the microbatches has.
std::vector<Link> links_of(std::span<const Microbatch> microbatches);

// Told of each computation as it finishes, with the time that it took once its inputs had arrived. It may be
// empty; otherwise a GPU is waited for after each.
using OnComputed = std::function<void(const Action& action, double seconds)>;

// `backward` is null for a schedule of forwards only. A failure ends the job.
void execute(const Site& site, Job& job, std::span<const Action> actions, std::span<const Microbatch> microbatches,
             const Backward* backward, StepProducts& products, const OnComputed& on_computed);

}  // namespace pipewright
