// The cost model estimates a step's time and memory under one way to cut and schedule a chain.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "partitioner/chain.h"
#include "partitioner/fabric.h"
#include "proto/plan.pb.h"
#include "scheduler/generators.h"

namespace pipewright {

struct Candidate {
  proto::Config::Pipeline pipeline;
  std::vector<int> cuts;     // Stage s takes the pieces [cuts[s], cuts[s + 1]).
  std::vector<Keeps> keeps;  // The vector is indexed by stage.
  int active_microbatches;

  int stages() const { return static_cast<int>(cuts.size()) - 1; }
  auto operator<=>(const Candidate&) const = default;
};

struct Estimate {
  // A Reduction is an all-reduce of gradients. It can start once `stages` have finished, and occupies their ranks'
  // connections for `seconds`.
  struct Reduction {
    std::vector<int> stages;
    double seconds;
    double busy_seconds;
  };

  Workload workload;
  ScheduleOptions options;
  std::vector<Holding> stage_holdings;
  std::vector<Holding> holdings;  // Each partition has one. A parameter that two of its stages use counts once.
  std::vector<Reduction> reductions;
  bool forwards_first;
  int64_t known_bytes;
  std::vector<int64_t> activation_bytes;  // The vector is indexed by partition.
  proto::Plan::Seconds seconds;

  bool has_first_pass() const { return forwards_first && options.order != Order::kSimple; }
  double step_seconds() const { return seconds.record() + seconds.pipeline() + seconds.reduce() + seconds.update(); }
  int64_t peak_bytes(int partition) const {
    return holdings[partition].bytes() + known_bytes + activation_bytes[partition];
  }
  int fullest_partition() const;
  int64_t peak_bytes() const { return peak_bytes(fullest_partition()); }
};

// An Estimator refers to the trace, the chain and the cluster, which must outlive it.
class Estimator {
 public:
  Estimator(const proto::Trace& trace, const Chain& chain, const proto::Config& resolved, const Cluster& cluster);

  const Chain& chain() const { return chain_; }
  int partitions() const { return fabric_.layout().partitions(); }
  int partition_of(const Candidate& candidate, int stage) const;
  // Returns true if no stage is empty and every pin holds.
  bool allows(const Candidate& candidate) const;

  // Returns lower bounds on time and memory, without making a schedule, in O(pieces + edges).
  Estimate bound(const Candidate& candidate) const;
  // Makes the schedule and simulates it.
  static void refine(Estimate& estimate);
  Estimate estimate(const Candidate& candidate) const;

 private:
  std::vector<Workload::Transfer> add_transfers(const std::vector<int>& stage_of, const Candidate& candidate,
                                                std::vector<Workload::Stage>& stages) const;
  void add_holdings(const std::vector<int>& stage_of, Estimate& estimate) const;
  void add_reduction(std::vector<int> stages, int64_t bytes, Estimate& estimate) const;

  const proto::Trace& trace_;
  const Chain& chain_;
  Fabric fabric_;
  const Cluster& cluster_;
  int microbatches_;
};

}  // namespace pipewright
