#include "cli/flags.h"

#include <absl/flags/flag.h>
#include <absl/strings/str_cat.h>

#include <filesystem>

#include "pipewright/error.h"
#include "proto/config.h"

ABSL_FLAG(std::optional<int>, n, std::nullopt, "number of ranks, one process each");
ABSL_FLAG(std::string, config, "", "config file, or settings such as partitions=2,ddp=true");
ABSL_FLAG(std::string, output, "", "place to save the result in");
ABSL_FLAG(bool, json, false, "switch that prints JSON instead of text");
ABSL_FLAG(std::string, model, "", "name of the model");
ABSL_FLAG(std::optional<int>, batch_size, std::nullopt, "number of sequences in a batch, over all replicas");
ABSL_FLAG(std::optional<int>, sequence_length, std::nullopt, "number of tokens in a sequence");

namespace pipewright::cli {

proto::Config read_config() {
  const std::string given = absl::GetFlag(FLAGS_config);
  const bool has_settings = given.empty() || given.find_first_of("=:{") != std::string::npos;
  std::error_code error;
  if (std::filesystem::exists(given, error) || !has_settings) return proto::load_config(given);
  try {
    return proto::parse_config(given);
  } catch (const Error& fault) {
    if (!std::filesystem::path(given).has_parent_path()) throw;
    throw Error(absl::StrCat(fault.what(), " If --config names a file, that does not exist."));
  }
}

int64_t within(std::string_view flag, int64_t value, int64_t most, std::string_view why) {
  if (value < 1) throw Error(absl::StrCat(flag, " must be 1 or more, not ", value, "."));
  if (value > most) throw Error(absl::StrCat(flag, " must be at most ", most, why, ", not ", value, "."));
  return value;
}

}  // namespace pipewright::cli
