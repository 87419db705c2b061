#include "partitioner/layout_search.h"

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <map>
#include <set>
#include <thread>

#include "partitioner/expectations.h"
#include "partitioner/prices.h"
#include "partitioner/sketch.h"
#include "partitioner/survey.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/limits.h"

namespace pipewright {
namespace {

using proto::Config;
using proto::Trace;

// A round plans this many layouts, with a part of the usual effort. Another follows while none has fitted.
constexpr size_t kLayoutsInRound = 12;
constexpr int kMostRounds = 3;
constexpr double kEffortInRound = 0.1;
// A sketch errs alike for layouts with the same partitions and tensor-parallel degree, so those must not fill a round.
constexpr int kMostAlike = 3;
// Planning takes time in proportion to partitions times microbatches, which is a layout's length. A long layout is
// tried only with two stages on a rank, and only while its round has room for it.
constexpr int64_t kLengthOfRound = 1 << 15;
constexpr int64_t kLongLayout = 1 << 11;

// The threads are limited because each planner holds tables as long as the trace.
void in_parallel(size_t count, absl::FunctionRef<void(size_t)> work) {
  std::atomic<size_t> next = 0;
  std::vector<std::future<void>> workers(std::clamp(std::thread::hardware_concurrency(), 1U, 8U));
  for (std::future<void>& worker : workers) {
    worker = std::async(std::launch::async, [&] {
      for (size_t i = next++; i < count; i = next++) work(i);
    });
  }
  for (std::future<void>& worker : workers) worker.get();
}

struct Contender {
  Option option;
  const Trace* trace;
  std::optional<Sketch> sketch;

  int64_t length() const { return int64_t{option.config.partitions()} * option.config.microbatches(); }
  double seconds() const { return option.plan ? step_seconds(*option.plan) : INFINITY; }

  void draw_sketch(const Cluster& cluster) try {
    const Config resolved = proto::resolve(option.config, cluster.ranks);
    if (can_cut_as_asked(*trace, resolved)) sketch = pipewright::sketch(*trace, resolved, cluster);
  } catch (const Error& error) {
    option.obstacle = error.what();
  }

  void plan(const Cluster& cluster, double effort) try {
    proto::Plan plan = make_plan(*trace, proto::resolve(option.config, cluster.ranks), cluster, effort);
    if (step_seconds(plan) < seconds()) option.plan = std::move(plan);
  } catch (const Error& error) {
    option.obstacle = error.what();
  }
};

std::vector<Option> fastest_first(std::vector<Contender> contenders) {
  std::ranges::stable_sort(contenders, {}, &Contender::seconds);
  std::vector<Option> options;
  for (Contender& contender : contenders) options.push_back(std::move(contender.option));
  return options;
}

int degree_of(const Trace& trace) { return std::max(trace.tensor_parallel_degree(), 1); }

[[noreturn]] void refuse(std::span<const Trace> traces, std::string_view wanted) {
  std::set<int64_t> sizes;
  std::set<int> degrees;
  for (const Trace& trace : traces) {
    sizes.insert(trace.rows());
    degrees.insert(degree_of(trace));
  }
  throw Error(absl::StrCat(
      "the trace cannot answer for ", wanted, ". It has tensor_parallel_degree=", absl::StrJoin(degrees, " or "),
      traces.front().rows() > 0 ? ", and microbatches of " + absl::StrJoin(sizes, " or ") + " rows" : "",
      ". Change the config, or record a trace under it for that many ranks."));
}

// Counts microbatches over all replicas. Here, ranks beyond the config's partitions are replicas even without ddp=true.
int64_t microbatches_in_step(const Trace& trace, Config config, int ranks) {
  if (config.has_partitions()) config.set_ddp(true);
  const int replicas = proto::replicas_of(proto::resolve(config, ranks), ranks);
  return config.has_microbatches() ? int64_t{config.microbatches()} * replicas : std::max(trace.microbatches(), 1);
}

// A setting that changes nothing stays out of the config, unless it was given.
Contender contender_for(const Trace& trace, Config config, int partitions, int replicas, int64_t microbatches) {
  config.clear_layout();
  config.set_partitions(partitions);
  if (replicas > 1) config.set_ddp(true);
  if (degree_of(trace) > 1) config.set_tensor_parallel_degree(degree_of(trace));
  config.set_microbatches(static_cast<int>(std::min<int64_t>(microbatches, INT32_MAX)));
  return {{std::move(config), replicas}, &trace};
}

// Returns nothing if the config, or the step's result, rules out these replicas with microbatches of the trace's size.
std::optional<int64_t> microbatches_for(const Trace& trace, const Config& config, int replicas) {
  const bool asks_for_replicas = config.ddp() || config.sharded_data_parallel_degree() > 1 ||
                                 (config.has_partitions() && config.has_tensor_parallel_degree());
  const bool changes_result = trace.depends_on_microbatches() || trace.depends_on_replicas();
  if (replicas > 1 && !asks_for_replicas && changes_result) return std::nullopt;
  if (replicas > 1 && config.has_ddp() && !config.ddp() && config.sharded_data_parallel_degree() <= 1)
    return std::nullopt;
  if (trace.batch_rows() == 0) {
    const int64_t share = rows_in_part(std::max(trace.microbatches(), 1), replicas);
    return !config.has_microbatches() || config.microbatches() == share ? std::optional(share) : std::nullopt;
  }
  const int64_t rows = rows_in_part(trace.batch_rows(), replicas);
  const int64_t microbatches = config.has_microbatches()         ? std::min<int64_t>(config.microbatches(), rows)
                               : trace.depends_on_microbatches() ? 1
                                                                 : rows_in_part(rows, trace.rows());
  if (rows_in_part(rows, microbatches) != trace.rows() || microbatches > proto::kMostMicrobatches) return std::nullopt;
  return microbatches;
}

void add_shardings(const Contender& whole, std::vector<Contender>& all) {
  const Config& given = whole.option.config;
  for (const int shards : proto::divisors_of(whole.option.replicas)) {
    if (given.has_sharded_data_parallel_degree() && shards != given.sharded_data_parallel_degree()) continue;
    Contender sharded = whole;
    if (shards > 1) sharded.option.config.set_sharded_data_parallel_degree(shards);
    all.push_back(sharded);
    if (given.has_shard_optimizer_state() || shards == whole.option.replicas) continue;
    sharded.option.config.set_shard_optimizer_state(true);
    all.push_back(std::move(sharded));
  }
}

std::vector<Contender> every_layout(std::span<const Trace> traces, const Config& config, int ranks) {
  std::vector<Contender> all;
  for (const Trace& trace : traces) {
    const int degree = degree_of(trace);
    if (ranks % degree != 0 || (config.has_tensor_parallel_degree() && degree != config.tensor_parallel_degree()))
      continue;
    for (const int partitions : proto::divisors_of(ranks / degree)) {
      if (config.has_partitions() && partitions != config.partitions()) continue;
      const int replicas = ranks / degree / partitions;
      const std::optional<int64_t> microbatches = microbatches_for(trace, config, replicas);
      if (!microbatches) continue;
      Contender whole = contender_for(trace, config, partitions, replicas, *microbatches);
      const bool is_free =
          !config.has_virtual_stages() && !config.has_partitions() && config.pipeline() == Config::AUTO;
      if (is_free && partitions > 1 && whole.length() > kLongLayout) whole.option.config.set_virtual_stages(2);
      add_shardings(whole, all);
    }
  }
  return all;
}

// Offloading is worth a look only for a layout that is short of memory. A DGX has about three times as much on its host
// as on its GPUs, and offloading may take twice as much.
std::vector<Contender> with_offloading(std::span<const Contender> sketched, const Cluster& cluster) {
  const double host_bytes = cluster.memory_bytes > 0 ? 2 * static_cast<double>(cluster.memory_bytes) : INFINITY;
  std::vector<Contender> more;
  for (const Contender& plain : sketched) {
    const Config& given = plain.option.config;
    if (!plain.sketch || !plain.sketch->recomputes || hardware_of(*plain.trace).host_bytes_per_second() == 0) continue;
    for (const auto [state, activations] : {std::pair(true, false), {false, true}, {true, true}}) {
      if ((state && given.has_offload_optimizer()) || (activations && given.has_offload_activations())) continue;
      if (state * plain.sketch->optimizer_bytes + activations * plain.sketch->activation_bytes > host_bytes) continue;
      Config& config = more.emplace_back(plain).option.config;
      if (state) config.set_offload_optimizer(true);
      if (activations) config.set_offload_activations(true);
    }
  }
  return more;
}

void sketch_all(std::span<Contender> contenders, const Cluster& cluster) {
  in_parallel(contenders.size(), [&](size_t i) { contenders[i].draw_sketch(cluster); });
}

// Moves the first few out of `waiting`.
std::vector<Contender> next_round(std::vector<Contender>& waiting) {
  std::vector<Contender> round;
  std::map<std::pair<int, int>, int> alike;
  int64_t length = 0;
  std::erase_if(waiting, [&](const Contender& contender) {
    if (round.size() == kLayoutsInRound) return false;
    const bool is_long = contender.length() > kLongLayout;
    if (is_long && !round.empty() && length + contender.length() > kLengthOfRound) return false;
    if (++alike[{contender.option.config.partitions(), degree_of(*contender.trace)}] > kMostAlike) return false;
    round.push_back(contender);
    length += contender.length();
    return true;
  });
  return round;
}

}  // namespace

std::vector<Option> rank_splits(Trace trace, const Config& config, const Cluster& cluster) {
  const int degree = config.has_tensor_parallel_degree() ? config.tensor_parallel_degree() : degree_of(trace);
  Config whole = config;
  if (degree > 1) whole.set_tensor_parallel_degree(degree);
  const int64_t microbatches = microbatches_in_step(trace, whole, cluster.ranks);
  const int64_t rows = trace.batch_rows() > 0 ? rows_in_part(trace.batch_rows(), microbatches) : trace.rows();
  const std::vector<Trace> traces = unfold(std::move(trace));
  const auto found =
      std::ranges::find_if(traces, [&](const Trace& one) { return degree_of(one) == degree && one.rows() == rows; });
  if (found == traces.end())
    refuse(traces, absl::StrCat("tensor_parallel_degree=", degree, " with ", microbatches, " microbatches in a step"));

  std::vector<Contender> splits;
  for (const int partitions : proto::divisors_of(cluster.ranks / degree)) {
    const int replicas = cluster.ranks / degree / partitions;
    splits.push_back(contender_for(*found, config, partitions, replicas, rows_in_part(microbatches, replicas)));
  }
  in_parallel(splits.size(), [&](size_t i) { splits[i].plan(cluster, 1); });
  return fastest_first(std::move(splits));
}

std::vector<Option> rank_layouts(Trace trace, const Config& config, const Cluster& cluster) {
  proto::resolve(config, cluster.ranks);  // It throws if the settings contradict each other or the ranks.
  const std::vector<Trace> traces = unfold(std::move(trace));
  std::vector<Contender> waiting = every_layout(traces, config, cluster.ranks);
  if (waiting.empty())
    refuse(traces, absl::StrCat("any layout of ", cluster.ranks, " ranks with ", proto::to_settings(config)));
  sketch_all(waiting, cluster);
  std::vector<Contender> offloading = with_offloading(waiting, cluster);
  sketch_all(offloading, cluster);
  std::ranges::move(offloading, std::back_inserter(waiting));
  std::ranges::stable_sort(waiting, [](const Contender& one, const Contender& other) {
    return one.sketch && (!other.sketch || one.sketch->is_better_than(*other.sketch));
  });

  std::vector<Contender> planned;
  for (int number = 0; number < kMostRounds && !waiting.empty(); ++number) {
    std::vector<Contender> round = next_round(waiting);
    in_parallel(round.size(), [&](size_t i) { round[i].plan(cluster, kEffortInRound); });
    std::ranges::move(round, std::back_inserter(planned));
    Contender& best = *std::ranges::min_element(planned, {}, &Contender::seconds);
    if (!best.option.plan) continue;
    best.plan(cluster, 1);
    break;
  }
  // A batch may have fewer rows than the config has microbatches, and a later batch more.
  for (Contender& contender : planned) {
    if (config.has_microbatches()) contender.option.config.set_microbatches(config.microbatches());
  }
  return fastest_first(std::move(planned));
}

}  // namespace pipewright
