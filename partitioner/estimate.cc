#include "partitioner/estimate.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <map>
#include <utility>

#include "partitioner/expectations.h"
#include "scheduler/simulator.h"

namespace pipewright {
namespace {

// The executor spends this long on starting a forward or a backward.
constexpr double kActionSeconds = 20e-6;

// A Cargo counts the tensors that go one way along a link.
struct Cargo {
  int tensors = 0;
  int64_t bytes = 0;

  // Returns the message, and adds to both ends the time for which it keeps them busy.
  Workload::Message send(const proto::Hardware::Link& link, double& sender_seconds, double& receiver_seconds) const {
    const double moving = static_cast<double>(bytes) / link.bytes_per_second();
    const double busy = link.busy_share() * (tensors * link.latency_seconds() + moving);
    sender_seconds += busy;
    receiver_seconds += busy;
    return {tensors > 0 ? link.latency_seconds() + (1 - link.busy_share()) * moving : 0, bytes};
  }
};

// On a stage that keeps only its inputs, the backward starts with the whole forward. add_transfers counts the inputs.
void recompute(Footprint& bytes) {
  bytes.backward = std::max(bytes.backward, bytes.forward);
  bytes.backward_input = std::max(bytes.backward_input, bytes.forward);
  bytes.kept = 0;
}

}  // namespace

int Estimate::fullest_partition() const {
  int fullest = 0;
  for (int partition = 1; partition < std::ssize(holdings); ++partition) {
    if (peak_bytes(partition) > peak_bytes(fullest)) fullest = partition;
  }
  return fullest;
}

Estimator::Estimator(const proto::Trace& trace, const Chain& chain, const proto::Config& resolved,
                     const Cluster& cluster)
    : trace_(trace),
      chain_(chain),
      fabric_(trace, resolved, cluster),
      cluster_(cluster),
      microbatches_(resolved.microbatches()) {}

int Estimator::partition_of(const Candidate& candidate, int stage) const {
  return rank_of_stage(order_of(candidate.pipeline), stage, partitions());
}

bool Estimator::allows(const Candidate& candidate) const {
  const std::vector<int>& cuts = candidate.cuts;
  if (cuts.front() != 0 || cuts.back() != chain_.size() || !std::ranges::is_sorted(cuts)) return false;
  if (std::ranges::adjacent_find(cuts) != cuts.end()) return false;
  for (int stage = 0; stage < candidate.stages(); ++stage) {
    const int partition = partition_of(candidate, stage);
    for (int piece = cuts[stage]; piece < cuts[stage + 1]; ++piece) {
      if (chain_.pieces[piece].pin.value_or(partition) != partition) return false;
    }
  }
  return true;
}

Estimate Estimator::bound(const Candidate& candidate) const {
  std::vector<int> stage_of(chain_.size());
  std::vector<Workload::Stage> stages;
  for (int index = 0; index < candidate.stages(); ++index) {
    const bool runs_twice = candidate.keeps[index] == Keeps::kInputs;
    Work work;
    for (int piece = candidate.cuts[index]; piece < candidate.cuts[index + 1]; ++piece) {
      stage_of[piece] = index;
      work.append(chain_.pieces[piece].work_under(candidate.keeps[index]));
    }
    work.forward += kActionSeconds;
    if (cluster_.training) work.backward_input += kActionSeconds + (runs_twice ? work.forward : 0);
    if (runs_twice) recompute(work.bytes);
    if (runs_twice || !cluster_.training) work.bytes.forward = work.bytes_without_gradients;
    stages.push_back(
        {partition_of(candidate, index), work.forward, work.backward_input, work.backward_weight, work.bytes});
  }
  std::vector<Workload::Transfer> transfers = add_transfers(stage_of, candidate, stages);

  Estimate estimate{.workload = {partitions(), std::move(stages), std::move(transfers), microbatches_},
                    .options = {cluster_.training ? order_of(candidate.pipeline) : Order::kForwardsOnly,
                                candidate.active_microbatches},
                    .forwards_first = cluster_.training && trace_.forwards_first(),
                    .known_bytes = trace_.buffer_bytes() + microbatches_ * trace_.known_bytes() + trace_.loss_bytes(),
                    .activation_bytes = std::vector<int64_t>(partitions())};
  add_holdings(stage_of, estimate);
  estimate.seconds.set_record(microbatches_ * trace_.record_seconds());
  for (int partition = 0; partition < partitions(); ++partition) {
    double work = 0;
    for (const int index : estimate.workload.stages_of(partition)) {
      const Workload::Stage& stage = estimate.workload.stage(index);
      work += (estimate.has_first_pass() ? 2 : 1) * stage.forward + stage.backward_input + stage.backward_weight;
      estimate.activation_bytes[partition] = std::max(estimate.activation_bytes[partition], stage.bytes.forward);
    }
    estimate.seconds.set_pipeline(std::max(estimate.seconds.pipeline(), microbatches_ * work));
    estimate.seconds.set_update(std::max(estimate.seconds.update(), estimate.holdings[partition].update_seconds));
  }
  return estimate;
}

void Estimator::refine(Estimate& estimate) {
  const Workload& workload = estimate.workload;
  const Simulation simulation = simulate(workload, generate(workload, estimate.options));
  ABSL_CHECK(simulation.fault.empty()) << simulation.fault;

  // Gradients become complete all through a stage's last action, so on average they can leave from its middle.
  std::vector<double> complete(workload.stages());
  std::vector<double> computing(workload.ranks());
  for (int rank = 0; rank < workload.ranks(); ++rank) {
    estimate.activation_bytes[rank] = simulation.ranks[rank].peak_bytes;
    for (const auto& [action, start, finish] : simulation.ranks[rank].timeline) {
      complete[action.stage] = (start + finish) / 2;
      computing[rank] = finish;
    }
  }
  std::vector<double> sending(workload.ranks());
  for (const auto& [stages, seconds, busy_seconds] : estimate.reductions) {
    double start = 0;
    for (const int stage : stages) start = std::max({start, complete[stage], sending[workload.rank_of(stage)]});
    for (const int stage : stages) {
      sending[workload.rank_of(stage)] = start + seconds;
      computing[workload.rank_of(stage)] += busy_seconds;
    }
  }
  if (estimate.has_first_pass()) {
    const ScheduleOptions forwards{Order::kForwardsOnly, estimate.options.active_microbatches};
    estimate.seconds.set_first_pass(simulate(workload, generate(workload, forwards)).step_time);
  }
  estimate.seconds.set_pipeline(estimate.seconds.first_pass() + simulation.step_time);
  estimate.seconds.set_reduce(std::max(std::ranges::max(sending), std::ranges::max(computing)) - simulation.step_time);
}

Estimate Estimator::estimate(const Candidate& candidate) const {
  Estimate result = bound(candidate);
  refine(result);
  return result;
}

std::vector<Workload::Transfer> Estimator::add_transfers(const std::vector<int>& stage_of, const Candidate& candidate,
                                                         std::vector<Workload::Stage>& stages) const {
  std::map<Link, std::pair<Cargo, Cargo>> cargoes;
  std::pair<int, int> previous = {-1, -1};  // A value goes to a stage only once.
  for (const Chain::Edge& edge : chain_.edges) {
    const Link link{stage_of[edge.from], stage_of[edge.to]};
    const std::pair delivery(edge.value, link.to);
    if (link.from == link.to || std::exchange(previous, delivery) == delivery) continue;
    auto& [values, gradients] = cargoes[link];
    values = {values.tensors + 1, values.bytes + edge.bytes};
    if (edge.has_gradient) gradients = {gradients.tensors + 1, gradients.bytes + edge.bytes};
  }

  std::vector<Workload::Transfer> transfers;
  for (const auto& [link, both] : cargoes) {
    const auto& [values, gradients] = both;
    Workload::Stage& from = stages[link.from];
    Workload::Stage& to = stages[link.to];
    if (candidate.keeps[link.to] == Keeps::kInputs) to.bytes.kept += values.bytes;
    if (from.rank == to.rank) {
      transfers.push_back({link, {0, values.bytes}, {0, gradients.bytes}});
      continue;
    }
    const proto::Hardware::Link& wire = fabric_.link_between(from.rank, to.rank);
    transfers.push_back({link, values.send(wire, from.forward, to.forward),
                         gradients.send(wire, to.backward_input, from.backward_input)});
  }
  return transfers;
}

// Reductions are listed in the order in which the engine starts them: later stages first, tied parameters last.
void Estimator::add_holdings(const std::vector<int>& stage_of, Estimate& estimate) const {
  const Workload& workload = estimate.workload;
  std::vector<Holding>& by_stage = estimate.stage_holdings;
  by_stage.resize(workload.stages());
  for (int piece = 0; piece < chain_.size(); ++piece) by_stage[stage_of[piece]] += chain_.pieces[piece].holding;

  estimate.holdings = chain_.pinned_unused;
  std::vector<int64_t> untied(workload.stages());
  for (int stage = 0; stage < workload.stages(); ++stage) {
    estimate.holdings[workload.rank_of(stage)] += by_stage[stage];
    untied[stage] = by_stage[stage].gradients;
  }
  std::map<std::vector<int>, int64_t> tied;  // The key lists the first stage of each rank that has a copy.
  for (const auto& [holding, pieces] : chain_.shared) {
    std::vector<int> firsts;
    for (int previous = -1; const int piece : pieces) {
      const int stage = stage_of[piece];
      if (std::exchange(previous, stage) == stage) continue;
      by_stage[stage] += holding;
      const auto same_rank = [&](int other) { return workload.rank_of(other) == workload.rank_of(stage); };
      if (std::ranges::any_of(firsts, same_rank)) continue;
      firsts.push_back(stage);
      estimate.holdings[workload.rank_of(stage)] += holding;
    }
    (firsts.size() > 1 ? tied[firsts] : untied[firsts.front()]) += holding.gradients;
  }
  for (int stage = workload.stages() - 1; stage >= 0; --stage) add_reduction({stage}, untied[stage], estimate);
  for (const auto& [stages, bytes] : tied) add_reduction(stages, bytes, estimate);
}

void Estimator::add_reduction(std::vector<int> stages, int64_t bytes, Estimate& estimate) const {
  std::vector<int> partitions;
  for (const int stage : stages) partitions.push_back(estimate.workload.rank_of(stage));
  const auto [seconds, busy_seconds] = fabric_.copies(partitions).pass(static_cast<double>(bytes));
  if (seconds > 0) estimate.reductions.push_back({std::move(stages), 2 * seconds, 2 * busy_seconds});
}

}  // namespace pipewright
