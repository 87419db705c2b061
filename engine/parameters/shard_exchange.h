// Through a ShardExchange, the replicas that shard the weights gather them for each use, and sum their gradients.
//
// Replicas may run different graphs, or none, and yet must start the same collectives in the same order. So before each
// collective they meet: every one says what it needs next, and all do all of it. One that is asked for a gradient gives
// what it has so far, or zeros. One that needs nothing more serves the others until they are done too. Replicas that
// are known to run the same graphs need the same things anyway, and skip the meetings.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>

#include "engine/parameters/gradient_buckets.h"
#include "engine/parameters/pipeline_rank.h"
#include "engine/transport/split_collectives.h"

namespace pipewright {

class ShardExchange {
 public:
  struct Weight {
    int parameter;
    at::ScalarType dtype;

    auto operator<=>(const Weight&) const = default;
  };

  // `gradients` is null if no replica has a backward.
  ShardExchange(const PipelineRank& rank, GradientBuckets* gradients, bool are_in_step)
      : rank_(rank), gradients_(gradients), are_in_step_(are_in_step) {}

  // Starts a gather that `gather` will finish.
  void prefetch(Weight weight);
  // Returns the unsharded weight, or an undefined tensor on a partition that does not hold it.
  at::Tensor gather(Weight weight);

  // Adds to the unsharded gradient, as GradientBuckets::add does to a shard.
  void add(int parameter, absl::FunctionRef<void(const at::Tensor& sum, bool empty)> add);
  // Starts to sum what has been added over the replicas, into their buckets.
  void reduce(int parameter);

  // Serves the other replicas until all have called this, and finishes all transfers.
  void settle();

 private:
  struct Request {
    enum Kind : uint8_t { kNothing, kGather, kReduce };
    Kind kind = kNothing;
    Weight weight{};

    auto operator<=>(const Request&) const = default;
  };

  // Returns whether any replica asked for anything.
  bool meet(Request own);
  Arrival start_gather(Weight weight) const;
  void start_reduction(int parameter);
  void finish_reduction();
  at::Tensor empty_gradient(int parameter) const;

  const PipelineRank& rank_;
  GradientBuckets* gradients_;
  bool are_in_step_;
  std::map<Weight, Arrival> arriving_;
  std::map<int, at::Tensor> sums_;
  std::optional<std::pair<int, Arrival>> reduction_;  // Only one is under way, which bounds the memory.
};

}  // namespace pipewright
