#include <absl/log/absl_check.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/ranges.h"
#include "proto/settings.h"

namespace pipewright::proto {
namespace {

int tensor_ranks(const Config& config) { return std::max(config.tensor_parallel_degree(), 1); }
bool has_replicas(const Config& config) { return config.ddp() || config.sharded_data_parallel_degree() > 1; }

std::string listed_divisors(int number) { return absl::StrJoin(divisors_of(number), ", "); }

Config merged_with_defaults(const Config& given, int ranks) {
  Config config;
  config.set_partitions(given.has_partitions() ? given.partitions()
                        : has_replicas(given)  ? 1
                                               : ranks / tensor_ranks(given));
  config.set_tensor_parallel_degree(1);
  config.set_sharded_data_parallel_degree(1);
  config.set_offload_activations(false);
  config.set_offload_optimizer(false);
  config.set_ddp(false);
  config.set_microbatches(1);
  config.set_pipeline(Config::AUTO);
  config.set_recompute(Config::Recompute::AUTO);
  config.set_active_microbatches(config.partitions() + 2);
  config.set_placement_strategy(Config::CLUSTER);
  config.set_optimize(Config::SPEED);
  config.set_memory_weight(given.optimize() == Config::MEMORY ? 1 : 0);
  config.set_auto_partition(true);
  config.set_default_partition(0);
  config.set_trace_execution_times(false);
  config.set_bucket_cap_mb(25);
  config.set_timeout_seconds(600);
  config.set_rewrites(true);
  config.set_fp16(false);
  config.set_bf16(false);
  config.set_shard_optimizer_state(false);
  config.set_stop_on_signal(false);
  config.set_loss_scope(Config::BATCH);
  config.set_static_mode(false);
  config.set_layout(Config::Layout::MANUAL);
  config.MergeFrom(given);
  return config;
}

void check_ranks(const Config& config, int ranks) {
  const int degree = tensor_ranks(config);
  if (ranks % degree != 0) {
    throw Error(absl::StrFormat(
        "tensor_parallel_degree=%1$d does not divide the job's %2$d ranks. Set it to one of %3$s, or start a multiple "
        "of %1$d ranks.",
        degree, ranks, listed_divisors(ranks)));
  }
  if (!config.has_partitions()) return;
  const int64_t needed = int64_t{config.partitions()} * degree;
  const std::string asked = absl::StrCat("partitions=", config.partitions(),
                                         degree > 1 ? absl::StrCat(" times tensor_parallel_degree=", degree) : "");
  if (needed > ranks) {
    throw Error(absl::StrFormat(
        "%1$s needs %2$d ranks, but the job has %3$d. Start it with `pipewright launch -n %2$d`, or set "
        "partitions=%4$d.",
        asked, needed, ranks, ranks / degree));
  }
  if (ranks % needed != 0) {
    throw Error(
        absl::StrFormat("%s does not divide the job's %d ranks. Set %s to one of %s, or start a multiple of %d ranks.",
                        asked, ranks, degree > 1 ? "partitions" : "it", listed_divisors(ranks / degree), needed));
  }
  if (needed < ranks && !has_replicas(config)) {
    throw Error(absl::StrFormat(
        "%s uses only %d of the job's %d ranks. Set ddp=true to train %d replicas, or set partitions=%d.", asked,
        needed, ranks, ranks / needed, ranks / degree));
  }
}

void check_sharding(const Config& resolved, int ranks) {
  const int replicas = replicas_of(resolved, ranks);
  if (replicas % resolved.sharded_data_parallel_degree() == 0) return;
  throw Error(absl::StrFormat(
      "sharded_data_parallel_degree=%d does not divide the number of replicas, which is %d on %d ranks. Set it to one "
      "of %s, or start more ranks.",
      resolved.sharded_data_parallel_degree(), replicas, ranks, listed_divisors(replicas)));
}

void check_partition(std::string_view what, int partition, int partitions) {
  if (partition < partitions) return;
  throw Error(
      absl::StrFormat("%s names partition %d, but with partitions=%d the last is %d. Lower it, or add partitions.",
                      what, partition, partitions, partitions - 1));
}

void check_cutting(const Config& config) {
  if (config.virtual_stages() > 1 && !config.auto_partition()) {
    throw Error(
        "auto_partition=false puts one stage on each partition, so it cannot have virtual_stages. Remove one of the "
        "two; pins hold under auto_partition too.");
  }
  if (!config.plan_file().empty() && !(config.assign().empty() && config.auto_partition())) {
    throw Error("plan_file brings its own cuts, so assign and auto_partition would be ignored. Remove them, or it.");
  }
}

// Checks that some layout keeps what the config sets, and then returns the config without any of that.
Config undecided(Config config, int ranks) {
  if (!config.plan_file().empty())
    throw Error("plan_file is for one layout, so layout=auto has nothing to choose. Remove one of the two.");
  if (config.loss_scope() == Config::REPLICA)
    throw Error(
        "under loss_scope=replica the loss depends on the layout, so layout=auto cannot choose that. Remove one.");
  const bool is_cut_by_hand = config.has_auto_partition() && !config.auto_partition();
  if (!config.has_partitions() && (is_cut_by_hand || !config.assign().empty()))
    throw Error("assign and auto_partition=false name partitions, so layout=auto needs `partitions` beside them.");
  Config plainest = config;
  if (!plainest.has_ddp() || !plainest.has_tensor_parallel_degree()) plainest.set_ddp(true);
  check_ranks(plainest, ranks);
  check_sharding(merged_with_defaults(plainest, ranks), ranks);
  config.clear_partitions();
  config.clear_ddp();
  config.clear_tensor_parallel_degree();
  config.clear_sharded_data_parallel_degree();
  config.clear_shard_optimizer_state();
  return config;
}

}  // namespace

Config resolve(const Config& config, int ranks) {
  ABSL_CHECK_GT(ranks, 0);
  try {
    check_ranges(config);
    const Config decided = config.layout() == Config::Layout::AUTO ? undecided(config, ranks) : config;
    check_ranks(decided, ranks);
    Config resolved = merged_with_defaults(decided, ranks);
    check_sharding(resolved, ranks);
    check_cutting(resolved);
    if (resolved.fp16() && resolved.bf16())
      throw Error("fp16 and bf16 are both true. Keep one; bf16 needs no loss scale.");
    check_partition("default_partition", resolved.default_partition(), resolved.partitions());
    for (const Config::Pin& pin : resolved.assign()) {
      check_partition("assign of " + quote(pin.module()), pin.partition(), resolved.partitions());
    }
    return resolved;
  } catch (const Error& error) {
    throw Error(absl::StrCat("config: ", error.what()));
  }
}

std::vector<int> divisors_of(int number) {
  std::vector<int> divisors;
  for (int divisor = 1; divisor <= number; ++divisor) {
    if (number % divisor == 0) divisors.push_back(divisor);
  }
  return divisors;
}

Config recording_settings(const Config& config) {
  Config settings;
  settings.set_device(config.device());
  settings.set_bf16(config.bf16());
  settings.set_fp16(config.fp16());
  settings.set_rewrites(config.rewrites() || !config.has_rewrites());
  settings.set_skip_rewrites(config.skip_rewrites());
  settings.set_loss_scope(config.loss_scope());
  return settings;
}

int replicas_of(const Config& resolved, int ranks) { return ranks / resolved.partitions() / tensor_ranks(resolved); }

std::vector<std::string> warnings(const Config& resolved, bool may_cut_more) {
  const int partitions = resolved.partitions();
  if (resolved.microbatches() < partitions) {
    if (!may_cut_more) return {};
    // With equal stages, a rank works for m of the m + p - 1 slots of a step.
    const auto idle_percent = [&](int microbatches) {
      return 100.0 * (partitions - 1) / (microbatches + partitions - 1);
    };
    const int better = 4 * partitions;
    return {absl::StrFormat(
        "microbatches=%d leaves each of %d partitions idle for %.0f%% of a step. microbatches=%d makes that %.0f%%.",
        resolved.microbatches(), partitions, idle_percent(resolved.microbatches()), better, idle_percent(better))};
  }
  if (resolved.pipeline() != Config::SIMPLE && resolved.active_microbatches() < partitions) {
    return {absl::StrFormat(
        "active_microbatches=%1$d lets only %1$d of %2$d partitions work at once. Raise it to %2$d if memory allows.",
        resolved.active_microbatches(), partitions)};
  }
  return {};
}

}  // namespace pipewright::proto
