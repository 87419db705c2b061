// A plan as a person reads it.
#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "partitioner/costs.h"
#include "partitioner/placement.h"
#include "partitioner/planner.h"

namespace pipewright {
namespace {

constexpr int kMostTiedLines = 8;

std::string count(int number, std::string_view one, std::string_view many) {
  return absl::StrCat(number, " ", number == 1 ? one : many);
}

std::string size(int64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double number = bytes / 1024.0;
  size_t unit = 0;
  for (; number >= 1024 && unit + 1 < kUnits.size(); ++unit) number /= 1024;
  return absl::StrFormat("%.1f %s", number, kUnits[unit]);
}

double seconds(const proto::Plan::Stage& stage) {
  return stage.forward_seconds() + stage.backward_input_seconds() + stage.backward_weight_seconds();
}

std::string modules(const proto::Plan::Stage& stage) {
  if (stage.first_module().empty()) return "-";
  if (stage.first_module() == stage.last_module()) return absl::Utf8SafeCHexEscape(stage.first_module());
  return absl::Utf8SafeCHexEscape(absl::StrCat(stage.first_module(), " .. ", stage.last_module()));
}

void append_stages(const proto::Plan& plan, std::span<const int> in_flight, std::string& text) {
  constexpr std::string_view kRow = "  %5s  %-*s  %10s  %4s  %10s\n";
  int width = std::string_view("modules").size();
  double total = 0;
  for (const proto::Plan::Stage& stage : plan.stages()) {
    width = std::max<int>(width, modules(stage).size());
    total += seconds(stage);
  }
  absl::StrAppendFormat(&text, kRow, "stage", width, "modules", "parameters", "time", "memory");
  for (int index = 0; index < plan.stages_size(); ++index) {
    const proto::Plan::Stage& stage = plan.stages(index);
    absl::StrAppendFormat(&text, kRow, absl::StrCat(index), width, modules(stage), size(stage.parameter_bytes()),
                          total > 0 ? absl::StrFormat("%.0f%%", 100 * seconds(stage) / total) : "-",
                          size(stage.state_bytes() + stage.kept_bytes() * in_flight[index]));
  }
}

void append_tied(const proto::Plan& plan, std::string& text) {
  const Placement placement(plan);
  int tied = 0;
  for (int index = 0; index < plan.parameters_size(); ++index) {
    if (placement.holders(index).size() < 2 || ++tied > kMostTiedLines) continue;
    const proto::Plan::Parameter& parameter = plan.parameters(index);
    absl::StrAppendFormat(&text, "Tied: %s (%s) on partitions %s\n",
                          absl::Utf8SafeCHexEscape(absl::StrJoin(parameter.names(), " = ")), size(parameter.bytes()),
                          absl::StrJoin(placement.holders(index), ", "));
  }
  if (tied > kMostTiedLines) absl::StrAppend(&text, "Tied: ", tied - kMostTiedLines, " more\n");
}

}  // namespace

std::string to_string(const proto::Plan& plan) {
  const std::vector<int> in_flight = microbatches_in_flight(plan, plan.microbatches());
  std::string text = absl::StrCat("Plan: ", count(plan.partitions(), "partition", "partitions"), " x ",
                                  count(plan.replicas(), "replica", "replicas"), "\n");
  append_stages(plan, in_flight, text);
  append_tied(plan, text);
  absl::StrAppend(&text, "Schedule: ", absl::AsciiStrToLower(proto::Config::Pipeline_Name(plan.pipeline())), ", ",
                  count(plan.microbatches(), "microbatch", "microbatches"), ", at most ",
                  in_flight.empty() ? 0 : in_flight.front(), " in flight\n");
  return text;
}

}  // namespace pipewright
