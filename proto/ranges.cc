#include "proto/ranges.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_cat.h>

#include <string_view>

#include "pipewright/error.h"
#include "proto/limits.h"
#include "proto/settings.h"
#include "proto/units.h"

namespace pipewright::proto {
namespace {

void check_at_least(std::string_view field, int value, int least) {
  if (value < least) throw Error(absl::StrCat(field, " must be ", least, " or more, not ", value, "."));
}

void check_count(std::string_view field, int value, int most) {
  check_at_least(field, value, 1);
  if (value > most) throw Error(absl::StrCat(field, " must be at most ", most, ", not ", value, "."));
}

// The limit keeps a count of bytes or milliseconds far from overflow.
void check_amount(std::string_view field, double value) {
  constexpr int kLargest = 1'000'000;
  if (value > 0 && value <= kLargest) return;
  throw Error(absl::StrCat(field, " must be above 0 and at most ", kLargest, ", not ", value, "."));
}

void check_path(std::string_view field, std::string_view path) {
  if (path != "~" && !path.starts_with("~/")) return;
  throw Error(absl::StrCat(field, " starts with ~, which only a shell expands. Write the home folder out."));
}

// The binary form keeps numbers that it has no name for.
void check_names(const google::protobuf::Message& message) {
  constexpr std::string_view kRemedy = ". Was the config written for another version of Pipewright?";
  const auto& reflection = *message.GetReflection();
  if (const auto& unknown = reflection.GetUnknownFields(message); !unknown.empty()) {
    throw Error(absl::StrCat("there is no field number ", unknown.field(0).number(), " of that type", kRemedy));
  }
  for (int i = 0; i < message.GetDescriptor()->field_count(); ++i) {
    const auto* field = message.GetDescriptor()->field(i);
    if (field->enum_type() == nullptr) continue;
    const int number = reflection.GetEnumValue(message, field);
    if (field->enum_type()->FindValueByNumber(number) == nullptr) {
      throw Error(absl::StrCat(field->name(), " has no value number ", number, kRemedy));
    }
  }
}

void check_pins(const Config& config) {
  absl::flat_hash_set<std::string_view> modules;
  for (const Config::Pin& pin : config.assign()) {
    check_names(pin);
    if (pin.module().empty()) throw Error("assign needs a module. Name one as named_modules() does, such as blocks.0.");
    const std::string pinned = "assign of " + quote(pin.module());
    if (!pin.has_partition()) throw Error(pinned + " needs a partition. Give one, counting from 0.");
    check_at_least("the partition in " + pinned, pin.partition(), 0);
    if (!modules.insert(pin.module()).second) throw Error(pinned + " is given twice. Keep one.");
  }
}

}  // namespace

void check_ranges(const Config& config) {
  check_names(config);
  check_pins(config);
  check_path("plan_file", config.plan_file());
  check_path("hardware", config.hardware());
  check_path("report_dir", config.report_dir());
  if (config.has_partitions()) check_count("partitions", config.partitions(), kLargestJob);
  if (config.has_tensor_parallel_degree())
    check_count("tensor_parallel_degree", config.tensor_parallel_degree(), kLargestJob);
  if (config.has_sharded_data_parallel_degree())
    check_count("sharded_data_parallel_degree", config.sharded_data_parallel_degree(), kLargestJob);
  if (config.has_microbatches()) check_count("microbatches", config.microbatches(), kMostMicrobatches);
  if (config.has_active_microbatches()) check_at_least("active_microbatches", config.active_microbatches(), 1);
  if (config.has_virtual_stages()) check_count("virtual_stages", config.virtual_stages(), kMostStagesOnARank);
  if (config.has_memory_limit() && !parse_bytes(config.memory_limit())) {
    throw Error(absl::StrCat("memory_limit must be a size such as 12GiB, not ", quote(config.memory_limit()), "."));
  }
  check_at_least("default_partition", config.default_partition(), 0);
  if (config.has_bucket_cap_mb()) check_amount("bucket_cap_mb", config.bucket_cap_mb());
  if (config.has_timeout_seconds()) check_amount("timeout_seconds", config.timeout_seconds());
  if (const double weight = config.memory_weight(); !(weight >= 0 && weight <= 1)) {
    throw Error(absl::StrCat("memory_weight must be from 0 (speed alone) to 1 (memory alone), not ", weight, "."));
  }
}

}  // namespace pipewright::proto
