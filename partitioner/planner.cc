#include "partitioner/planner.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <deque>
#include <optional>
#include <utility>
#include <vector>

#include "partitioner/dataflow.h"
#include "partitioner/expectations.h"
#include "partitioner/first_cuts.h"
#include "partitioner/out_of_memory.h"
#include "partitioner/plan_message.h"
#include "partitioner/rank_share.h"
#include "partitioner/saved_plan.h"
#include "partitioner/search.h"
#include "pipewright/error.h"
#include "proto/limits.h"

namespace pipewright {
namespace {

using proto::Config;

// A more intricate schedule must gain this much, since it has costs that the cost model does not see.
constexpr double kGainForIntricacy = 0.004;

struct Shape {
  Config::Pipeline pipeline;
  int virtual_stages;
};

// Returns the shapes with the plainest first.
std::vector<Shape> shapes_to_try(const Config& config, int anchors) {
  const bool is_free = config.pipeline() == Config::AUTO && !config.has_virtual_stages() && config.assign().empty() &&
                       config.auto_partition() && config.partitions() > 1;
  const int fewest = std::max(config.virtual_stages(), 1);
  const int most = is_free ? std::min(proto::kMostAutoStagesOnARank, anchors / config.partitions()) : fewest;
  std::vector<Shape> shapes;
  for (int count = fewest; count <= most; ++count) {
    for (const Config::Pipeline pipeline : {Config::INTERLEAVED, Config::ZERO_BUBBLE, Config::SIMPLE}) {
      const bool is_tried = config.pipeline() == Config::AUTO && (pipeline != Config::SIMPLE || count == 1);
      if (is_tried || pipeline == config.pipeline()) shapes.push_back({pipeline, count});
    }
  }
  return shapes;
}

void check_model_fills(int anchors, const Config& config, int ranks) {
  const int partitions = config.partitions();
  const int most = std::max(anchors, 1);
  if (partitions <= most && config.virtual_stages() > most / partitions) {
    throw Error(absl::StrFormat(
        "virtual_stages=%d is more than the model can fill: each stage needs an operator that uses a parameter, and "
        "the step has %d for %d partitions. Set it to %d or less.",
        config.virtual_stages(), anchors, partitions, most / partitions));
  }
  if (partitions <= most) return;
  int divisor = most;
  while (ranks / std::max(config.tensor_parallel_degree(), 1) % divisor != 0) --divisor;
  throw Error(absl::StrFormat(
      "partitions=%d is more than the model can fill: each partition needs an operator that uses a parameter, and the "
      "step has %d, so at most %d will work. Run partitions=%d on fewer ranks, or keep all %d with "
      "partitions=%d,ddp=true.",
      partitions, anchors, most, most, ranks, divisor));
}

class Planner {
 public:
  Planner(const proto::Trace& trace, const Config& config, const Cluster& cluster)
      : trace_(trace), config_(config), cluster_(cluster), pins_(trace, config) {
    const auto add_chain = [&](std::vector<int> order) {
      chains_.emplace_back(trace, std::move(order), pins_, config.partitions(), cluster.training);
    };
    if (!config.auto_partition()) {
      ManualCuts manual = follow_pins(trace, config, pins_);
      add_chain(std::move(manual.order));
      manual_cuts_ = std::move(manual.cuts);
    } else if (config.virtual_stages() > 1) {
      add_chain(anchors_of(trace));
    } else {
      std::ranges::for_each(orders_to_try(trace, pins_, config.partitions()), add_chain);
    }
    goal_ = {.memory_weight = config.memory_weight(),
             .memory_limit = cluster.memory_limit(config),
             .cuts = config.auto_partition()};
  }

  proto::Plan plan(double effort) {
    const std::vector<Shape> shapes = shapes_to_try(config_, chains_.front().size());
    effort_ = std::llround(effort * static_cast<double>(total_effort())) / std::ssize(shapes) / std::ssize(chains_);
    for (const Shape shape : shapes) {
      for (const Chain& chain : chains_) try_shape(Estimator(trace_, chain, config_, cluster_), shape);
    }
    if (!best_) {
      throw Error(
          absl::StrFormat("assign: no cut into %d stages a partition keeps the pins. Stages follow the order in which "
                          "the step uses its "
                          "parameters, and each needs one. Change virtual_stages, or move a pin.",
                          config_.virtual_stages()));
    }
    proto::Plan plan = to_message(trace_, pins_, *best_chain_, *best_);
    set_degrees(plan, config_, cluster_.ranks);
    set_work(plan, trace_);
    plan.set_memory_limit(goal_.memory_limit);
    if (!goal_.fits(best_->estimate)) throw Error(explain_out_of_memory(plan, trace_, config_));
    return plan;
  }

 private:
  // A search is worth about ten steps, and at most a few seconds.
  int64_t total_effort() const {
    double seconds = 0;
    for (const Chain::Piece& piece : chains_.front().pieces) seconds += piece.work.seconds();
    seconds *= 10.0 * config_.microbatches() / config_.partitions();
    return static_cast<int64_t>(std::clamp(seconds, 0.003, 1.5) / 25e-9);
  }

  std::optional<Found> first_guess(const Estimator& estimator, Shape shape, double memory_weight, int cap) const {
    const int count = config_.partitions() * shape.virtual_stages;
    std::vector<StagePlace> stages;
    for (int stage = 0; stage < count; ++stage) {
      const int in_flight = std::min((count - stage - 1) / shape.virtual_stages + 1, cap);
      stages.push_back({rank_of_stage(order_of(shape.pipeline), stage, config_.partitions()),
                        std::min(shape.pipeline == Config::SIMPLE ? INT_MAX : in_flight, config_.microbatches())});
    }
    const auto cuts = manual_cuts_ ? manual_cuts_ : balance(estimator.chain(), stages, memory_weight);
    if (!cuts) return std::nullopt;
    const Candidate candidate{shape.pipeline, *cuts, std::vector(count, Keeps::kAll), cap};
    if (cluster_.training && config_.recompute() == Config::Recompute::ALWAYS) return recomputing(estimator, candidate);
    return Found{candidate, estimator.estimate(candidate)};
  }

  // Returns the candidate with all its stages recomputed: by region, unless whole stages take less memory.
  static Found recomputing(const Estimator& estimator, Candidate candidate) {
    std::optional<Found> leanest;
    for (const Keeps keeps : estimator.chain().choices) {
      if (keeps < Keeps::kRegionInputs) continue;
      std::ranges::fill(candidate.keeps, keeps);
      Found found{candidate, estimator.estimate(candidate)};
      if (!leanest || found.estimate.peak_bytes() < leanest->estimate.peak_bytes()) leanest = std::move(found);
    }
    return std::move(leanest).value();
  }

  void try_shape(const Estimator& estimator, Shape shape) {
    std::optional<Found> found = first_guess(estimator, shape, goal_.memory_weight, config_.active_microbatches());
    if (!found) return;
    Goal unlimited = goal_;
    unlimited.memory_limit = 0;
    found = search(estimator, *std::move(found), unlimited, effort_);
    if (!goal_.fits(found->estimate)) {
      if (best_ && goal_.fits(best_->estimate) && !found->beats(*best_, unlimited)) return;
      found = make_fit(estimator, shape, *found);
    }
    if (best_ && !found->beats(*best_, goal_, kGainForIntricacy)) return;
    best_ = std::move(found);
    best_chain_ = &estimator.chain();
  }

  // Recomputation and a lower cap are used only here. The leanest candidate does not depend on the limit, so the limit
  // that an error suggests does fit.
  Found make_fit(const Estimator& estimator, Shape shape, const Found& fastest) const {
    Goal goal{.memory_weight = 1,
              .cuts = goal_.cuts,
              .recompute = cluster_.training && config_.recompute() == Config::Recompute::AUTO,
              .highest_cap = shape.pipeline == Config::SIMPLE ? 0 : config_.active_microbatches()};
    Found leanest = first_guess(estimator, shape, 1, goal.highest_cap > 0 ? 1 : config_.active_microbatches()).value();
    if (goal.recompute) {
      Found all = recomputing(estimator, leanest.candidate);
      if (all.beats(leanest, goal)) leanest = std::move(all);
    }
    leanest = search(estimator, leanest, goal, effort_ / 2);

    goal.memory_weight = 0;
    goal.memory_limit = goal_.memory_limit;
    if (!goal.fits(leanest.estimate)) return fastest.beats(leanest, goal) ? fastest : leanest;
    const Found squeezed = squeeze(estimator, fastest, goal);
    return search(estimator, squeezed.beats(leanest, goal) ? squeezed : leanest, goal, effort_);
  }

  const proto::Trace& trace_;
  const Config& config_;
  Cluster cluster_;
  Pins pins_;
  std::deque<Chain> chains_;
  std::optional<std::vector<int>> manual_cuts_;
  Goal goal_;
  int64_t effort_ = 0;

  std::optional<Found> best_;
  const Chain* best_chain_ = nullptr;
};

}  // namespace

bool can_cut_as_asked(const proto::Trace& trace, const Config& resolved) try {
  check_model_fills(static_cast<int>(anchors_of(trace).size()), resolved, resolved.partitions());
  Pins(trace, resolved).earliest(std::vector<int>(trace.operators_size()));
  return true;
} catch (const Error&) {
  return false;
}

proto::Plan make_plan(const proto::Trace& trace, const Config& resolved, const Cluster& cluster, double effort) {
  // The divisor leaves room for virtual stages and links.
  if (int64_t{resolved.partitions()} * resolved.microbatches() > proto::kLargestStep / 16) {
    throw Error(absl::StrFormat("%d microbatches on %d partitions are too many to schedule. Lower microbatches.",
                                resolved.microbatches(), resolved.partitions()));
  }
  const proto::Trace own = share_of_rank(trace, resolved, cluster);
  if (!resolved.plan_file().empty()) return reuse_plan(own, resolved, cluster.ranks, cluster.training);
  check_model_fills(static_cast<int>(anchors_of(own).size()), resolved, cluster.ranks);
  return Planner(own, resolved, cluster).plan(effort);
}

}  // namespace pipewright
