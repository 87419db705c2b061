// The executor runs one rank's actions of any schedule.
#pragma once

#include <span>
#include <vector>

#include "engine/parameters/gradient_buckets.h"
#include "engine/parameters/pipeline_rank.h"
#include "engine/runtime/microbatch.h"
#include "engine/transport/job.h"
#include "scheduler/schedule.h"

namespace pipewright {

// For each microbatch, this holds the gradient of each loss term, which is undefined if the term has none.
using Seeds = std::vector<std::vector<at::Tensor>>;

struct Backward {
  GradientBuckets& gradients;
  Seeds seeds;
  bool reduces = false;  // The last batch of a sum also all-reduces the gradients.
  // If this is set, the schedule pauses after all forwards, and it gives the seeds. The call is collective.
  std::function<Seeds(BatchResults& results)> seeds_after_forwards;
};

// Returns the links that any of the microbatches has.
std::vector<Link> links_of(std::span<const Microbatch> microbatches);

// This callback is told of each computation as it finishes, with the time that it took once its inputs had arrived. It
// may be empty. If it is not, the executor waits for the GPU after each computation.
using OnComputed = std::function<void(const Action& action, double seconds)>;

// `backward` is null for a schedule of forwards only. A failure ends the job.
//
// Replicas that shard the weights all run the same actions, so some may name microbatches that this one lacks. See
// ShardExchange for `are_in_step`.
void execute(const PipelineRank& rank, Job& job, std::span<const Action> actions,
             std::span<const Microbatch> microbatches, const Backward* backward, BatchResults& results,
             const OnComputed& on_computed, bool are_in_step = true);

}  // namespace pipewright
