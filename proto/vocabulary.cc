#include "proto/vocabulary.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <iterator>

#include "pipewright/error.h"

namespace pipewright::proto {
namespace {

constexpr struct {
  std::string_view alias, field;
} kKeyAliases[] = {{"pipeline_parallel_degree", "partitions"}};

constexpr struct {
  std::string_view field, alias, value;
} kValueAliases[] = {
    {"placement_strategy", "DPT", "cluster"},
    {"placement_strategy", "TPD", "spread"},
    {"device", "cuda", "gpu"},
    {"trace_device", "cuda", "gpu"},
};

constexpr std::string_view kAnyValue = "*";
constexpr std::string_view kSameDraws = "tensor-parallel ranks draw the masks that one rank would, by `seed`";
constexpr std::string_view kSameBatch = "tensor-parallel ranks always share their replica's batch";
constexpr std::string_view kOneByOne = "each sharded matrix is gathered alone, one ahead of its use";
constexpr std::string_view kFp32Weights = "weights are updated in fp32; set fp16=true for mixed precision";
constexpr std::string_view kChosenForYou = "the launcher picks the port, and the device picks the back end";
constexpr std::string_view kAlwaysRecorded = "every step is recorded afresh, and static_mode=true makes that cheap";

constexpr struct {
  std::string_view key, harmless, reason;
} kMissingFeatures[] = {
    {"tensor_parallel_seed", "0", kSameDraws},
    {"prescaled_batch", kAnyValue, kSameBatch},
    {"sdp_reduce_bucket_size", "5e8", kOneByOne},
    {"sdp_param_persistence_threshold", "1e6", kOneByOne},
    {"sdp_max_live_parameters", "1e9", kOneByOne},
    {"sdp_hierarchical_allgather", "true", kOneByOne},
    {"sdp_gradient_clipping", "1", "the program clips, with clip_grad_norm"},
    {"fp16_params", "false", kFp32Weights},
    {"_fp32_grad_accumulation", kAnyValue, kFp32Weights},
    {"activation_loading_horizon", "4", "offloaded activations come back four ahead of their use"},
    {"ddp_dist_backend", "auto", kChosenForYou},
    {"ddp_port", "", kChosenForYou},
    {"horovod", "false", "replicas come from ddp=true, not from Horovod"},
    {"contiguous", "true", "partitions are always contiguous"},
    {"deterministic_server", kAnyValue, "work always runs in a fixed order"},
    {"skip_tracing", "false", kAlwaysRecorded},
    {"fast_mode", "false", kAlwaysRecorded},
    {"delayed_parameter_initialization", "false",
     "the program defers a model itself, by building it inside pipewright::deferred"},
};

bool same_value(std::string_view a, std::string_view b) {
  if (double x = 0, y = 0; absl::SimpleAtod(a, &x) && absl::SimpleAtod(b, &y)) return x == y;
  if (bool x = false, y = false; absl::SimpleAtob(a, &x) && absl::SimpleAtob(b, &y)) return x == y;
  return absl::EqualsIgnoreCase(a, b);
}

}  // namespace

bool same_name(std::string_view a, std::string_view b) {
  const auto joined = [](std::string_view name) {
    return absl::StrReplaceAll(name, {{"_", ""}, {"-", ""}, {" ", ""}});
  };
  return absl::EqualsIgnoreCase(joined(a), joined(b));
}

std::string_view unalias_key(std::string_view key) {
  for (const auto& entry : kKeyAliases) {
    if (same_name(key, entry.alias)) return entry.field;
  }
  return key;
}

std::string_view unalias_value(std::string_view field, std::string_view value) {
  for (const auto& entry : kValueAliases) {
    if (field == entry.field && same_name(value, entry.alias)) return entry.value;
  }
  return value;
}

bool is_unused_feature(std::string_view key, std::string_view value) {
  for (const auto& entry : kMissingFeatures) {
    if (!same_name(key, entry.key)) continue;
    if (entry.harmless == kAnyValue || same_value(value, entry.harmless)) return true;
    throw Error(absl::StrCat(entry.key, "=", quote(value), " is not supported: ", entry.reason, ". Remove it",
                             entry.harmless.empty() ? "" : ", or set it to ", entry.harmless, "."));
  }
  return false;
}

Settings unwrap(Settings settings) {
  const bool is_distribution =
      std::ranges::any_of(settings, [](const Setting& setting) { return same_name(setting.key, "smdistributed"); });
  Settings inner;
  for (Setting& setting : settings) {
    const auto is = [&](std::string_view name) { return same_name(setting.key, name); };
    if (is_distribution && (is("mpi") || is("torch_distributed"))) continue;  // The ranks have started by now.
    if (setting.is_group && (is("distribution") || is("smdistributed") || is("modelparallel") || is("parameters"))) {
      std::ranges::move(unwrap(std::move(setting.members)), std::back_inserter(inner));
    } else if (!is("enabled")) {
      inner.push_back(std::move(setting));
    } else if (!same_value(setting.value, "true")) {
      throw SettingError(setting.line, absl::StrCat("enabled must be true, not ", quote(setting.value),
                                                    ". To train without a pipeline, set partitions=1."));
    }
  }
  return inner;
}

std::vector<std::string> other_keys() {
  std::vector<std::string> keys;
  for (const auto& entry : kKeyAliases) keys.emplace_back(entry.alias);
  for (const auto& entry : kMissingFeatures) keys.emplace_back(entry.key);
  return keys;
}

}  // namespace pipewright::proto
