#include "proto/validation.h"

#include <absl/container/flat_hash_set.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "pipewright/error.h"
#include "proto/limits.h"
#include "proto/ranges.h"
#include "proto/settings.h"
#include "proto/units.h"

namespace pipewright::proto {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;

// These limits keep every sum far from overflow, and every table small.
constexpr double kMostBytes = 0x1p62;
constexpr double kMostBytesInTrace = 0x1p52;
constexpr double kMostSeconds = 1e6;
constexpr double kMostOfAnything = 1e30;
constexpr int64_t kMostUses = 1 << 24;

template <class... Arguments>
void require(bool holds, const absl::FormatSpec<Arguments...>& format, const Arguments&... arguments) {
  if (!holds) throw Error(absl::StrFormat(format, arguments...));
}

void check_real(std::string_view field, double value) {
  constexpr std::string_view kCounts[] = {"bytes", "elements", "flops", "rows", "size", "tokens"};
  const bool is_count = std::ranges::count(kCounts, field) > 0;
  const double most = field == "busy_share"                        ? 1
                      : field.ends_with("_per_second") || is_count ? kMostOfAnything
                                                                   : kMostSeconds;
  require(value >= 0 && value <= most, "%s must be from 0 to %g, not %g.", field, most, value);
}

// Checks the seconds and bytes at any depth, and returns the sum of the bytes.
double check_amounts(const Message& message) {
  const auto& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  reflection.ListFields(message, &fields);
  double bytes = 0;
  for (const FieldDescriptor* field : fields) {
    if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
      check_real(field->name(), reflection.GetDouble(message, field));
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_INT64 && !field->is_repeated()) {
      const int64_t value = reflection.GetInt64(message, field);
      require(value >= 0, "%s must be 0 or more, not %d.", field->name(), value);
      if (field->name() != "memory_limit") bytes += static_cast<double>(value);
    } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_MESSAGE) {
      const bool repeated = field->is_repeated();
      for (int i = 0; i < (repeated ? reflection.FieldSize(message, field) : 1); ++i) {
        try {
          bytes += check_amounts(repeated ? reflection.GetRepeatedMessage(message, field, i)
                                          : reflection.GetMessage(message, field));
        } catch (const Error& error) {
          throw Error(absl::StrCat(field->name(), repeated ? absl::StrCat("[", i, "]") : "", ".", error.what()));
        }
      }
    }
  }
  return bytes;
}

// `list`[`position`].`field` holds `index`, which picks one of `count` `things`.
void check_index(std::string_view list, int position, std::string_view field, int index, int count,
                 std::string_view things) {
  require(0 <= index && index < count, "%s[%d].%s is %d, but there are %d %s, counted from 0.", list, position, field,
          index, count, things);
}

void check_counts(const Plan& plan) {
  for (const auto& [field, count] : {std::pair{"partitions", plan.partitions()},
                                     {"replicas", plan.replicas()},
                                     {"microbatches", plan.microbatches()},
                                     {"active_microbatches", plan.active_microbatches()}}) {
    require(count >= 1, "%s must be 1 or more, not %d.", field, count);
  }
  require(int64_t{plan.microbatches()} * (plan.stages_size() + plan.links_size()) <= kLargestStep,
          "%d microbatches on %d stages are too many to schedule.", plan.microbatches(), plan.stages_size());
  require(int64_t{plan.partitions()} * plan.replicas() <= kLargestStep, "%d partitions times %d replicas are too many.",
          plan.partitions(), plan.replicas());
  require(plan.memory_size() == plan.partitions(), "memory needs one entry for each of the %d partitions, not %d.",
          plan.partitions(), plan.memory_size());
}

void check_stages(const Plan& plan) {
  std::vector<bool> has_stage(plan.partitions());
  for (int i = 0; i < plan.stages_size(); ++i) {
    check_index("stages", i, "partition", plan.stages(i).partition(), plan.partitions(), "partitions");
    has_stage[plan.stages(i).partition()] = true;
  }
  for (int i = 0; i < plan.partitions(); ++i) require(has_stage[i], "partition %d has no stage.", i);
}

void check_links(const Plan& plan) {
  absl::flat_hash_set<std::pair<int, int>> seen;
  for (int i = 0; i < plan.links_size(); ++i) {
    const int from = plan.links(i).from();
    const int to = plan.links(i).to();
    check_index("links", i, "from", from, plan.stages_size(), "stages");
    check_index("links", i, "to", to, plan.stages_size(), "stages");
    require(from < to, "links[%d] goes from stage %d to %d, but values flow to later stages only.", i, from, to);
    require(seen.emplace(from, to).second, "links[%d] repeats the link from stage %d to %d.", i, from, to);
  }
}

void check_values(const Trace& trace) {
  std::vector<bool> produced(trace.values_size());
  for (int i = 0; i < trace.operators_size(); ++i) {
    for (const int value : trace.operators(i).inputs()) {
      check_index("operators", i, "inputs", value, trace.values_size(), "values");
      require(produced[value], "operators[%d] reads value %d, which no earlier operator produces.", i, value);
    }
    for (const int value : trace.operators(i).outputs()) {
      check_index("operators", i, "outputs", value, trace.values_size(), "values");
      require(!produced[value], "operators[%d] produces value %d a second time.", i, value);
      produced[value] = true;
    }
  }
}

// A plan lists every ordinal up to a parameter's last, so the gaps count towards the limit.
void check_uses(const Trace& trace) {
  std::vector<int> last(trace.parameters_size());
  int64_t listed = 0;
  for (int i = 0; i < trace.operators_size(); ++i) {
    for (const Trace::Use& use : trace.operators(i).uses()) {
      check_index("operators", i, "uses.parameter", use.parameter(), trace.parameters_size(), "parameters");
      require(use.ordinal() >= last[use.parameter()], "operators[%d].uses.ordinal must be %d or more, not %d.", i,
              last[use.parameter()], use.ordinal());
    }
    for (const Trace::Use& use : trace.operators(i).uses()) {
      int& latest = last[use.parameter()];
      listed += std::max(use.ordinal() - latest, 0);
      latest = std::max(latest, use.ordinal());
      require(listed <= kMostUses, "operators[%d].uses.ordinal is too large at %d.", i, use.ordinal());
    }
  }
}

void check_rate(std::string_view field, double rate) {
  require(rate >= 1, "%s must be 1 or more, not %g.", field, rate);
}

void check_trace(const Trace& trace) {
  require(trace.microbatches() >= 0 && trace.microbatches() <= kLargestStep,
          "microbatches must be from 0 to %d, not %d.", kLargestStep, trace.microbatches());
  require(!trace.operators().empty(), "it has no operators.");
  require(trace.batch_rows() == 0 || trace.rows() > 0, "it has batch_rows, but no rows.");
  require(trace.tensor_parallel_degree() >= 0 && trace.tensor_parallel_degree() <= kLargestJob,
          "tensor_parallel_degree must be from 0 to %d, not %d.", kLargestJob, trace.tensor_parallel_degree());
  if (trace.has_within_machine())
    check_rate("within_machine.bytes_per_second", trace.within_machine().bytes_per_second());
  if (trace.has_between_machines())
    check_rate("between_machines.bytes_per_second", trace.between_machines().bytes_per_second());
  check_values(trace);
  check_uses(trace);
}

}  // namespace

void validate(const Plan& plan) {
  check_counts(plan);
  require(check_amounts(plan) * plan.microbatches() <= kMostBytes, "its bytes add up to more than can be counted.");
  require(plan.pipeline() != Config::AUTO && Config::Pipeline_IsValid(plan.pipeline()),
          "pipeline must be SIMPLE, INTERLEAVED or ZERO_BUBBLE.");
  check_stages(plan);
  check_links(plan);
  for (int i = 0; i < plan.parameters_size(); ++i) {
    require(!plan.parameters(i).stages().empty(), "parameters[%d] has no stage.", i);
    for (const int stage : plan.parameters(i).stages()) {
      check_index("parameters", i, "stages", stage, plan.stages_size(), "stages");
    }
  }
}

void validate(const Trace& trace) {
  require(check_amounts(trace) <= kMostBytesInTrace, "its bytes add up to more than can be counted.");
  check_trace(trace);
  for (const Trace& alternative : trace.alternatives()) {
    require(alternative.batch_rows() == trace.batch_rows(), "it and its alternatives need the same batch_rows.");
    check_trace(alternative);
  }
  check_ranges(trace.settings());
  if (trace.has_hardware()) validate(trace.hardware());
}

void validate(const Hardware& hardware) {
  check_amounts(hardware);
  const auto is_fallback = [](const Hardware::Rate& rate) {
    return rate.arithmetic() == Hardware::MATMUL && rate.dtype() == Hardware::FP32;
  };
  require(std::ranges::any_of(hardware.rates(), is_fallback),
          "it needs a rate for matrix products in fp32, as in `rates { flops_per_second: 50e12 }`.");
  absl::flat_hash_set<std::tuple<int, int, double>> seen;
  for (int i = 0; const Hardware::Rate& rate : hardware.rates()) {
    check_rate(absl::StrCat("rates[", i, "].flops_per_second"), rate.flops_per_second());
    require(seen.emplace(rate.arithmetic(), rate.dtype(), rate.size()).second,
            "rates[%d] has the arithmetic, the dtype and the size of an earlier one.", i);
    ++i;
  }
  check_rate("memory_bytes_per_second", hardware.memory_bytes_per_second());
  check_rate("within_machine.bytes_per_second", hardware.within_machine().bytes_per_second());
  if (hardware.has_between_machines())
    check_rate("between_machines.bytes_per_second", hardware.between_machines().bytes_per_second());
  for (const auto& [field, rate] : {std::pair{"update_bytes_per_second", hardware.update_bytes_per_second()},
                                    {"elements_per_second", hardware.elements_per_second()},
                                    {"host_bytes_per_second", hardware.host_bytes_per_second()}}) {
    if (rate > 0) check_rate(field, rate);
  }
  require(hardware.memory().empty() || parse_bytes(hardware.memory()).has_value(),
          "memory must be a size such as \"80GiB\", not %s.", quote(hardware.memory()));
  require(hardware.ranks_per_machine() >= 0 && hardware.links_per_machine() >= 0,
          "ranks_per_machine and links_per_machine cannot be negative.");
}

}  // namespace pipewright::proto
