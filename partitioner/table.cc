#include "partitioner/table.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>
#include <string_view>

#include "partitioner/expectations.h"
#include "partitioner/placement.h"
#include "proto/units.h"

namespace pipewright {
namespace {

constexpr int kMostTiedLines = 8;

double seconds(const proto::Plan::Stage& stage) {
  return stage.forward_seconds() + stage.backward_input_seconds() + stage.backward_weight_seconds();
}

std::string printable(std::string text) {
  std::erase_if(text, absl::ascii_iscntrl);
  return text;
}

std::string modules(const proto::Plan::Stage& stage) {
  const auto name = [](const proto::Plan::Module& module) {
    return absl::StrCat(absl::Utf8SafeCHexEscape(module.path()), module.tied() ? " (tied)" : "");
  };
  if (stage.modules().empty()) return "-";
  const std::string first = name(stage.modules(0));
  return stage.modules_size() == 1 ? first : absl::StrCat(first, " .. ", name(*stage.modules().rbegin()));
}

void append_stages(const proto::Plan& plan, std::string& text) {
  constexpr std::string_view kRow = "  %5s  %9s  %-*s  %10s  %4s%s\n";
  constexpr std::string_view kRecomputed[] = {"", "  cheap operators recomputed", "  recomputed by region",
                                              "  recomputed"};
  int width = std::string_view("modules").size();
  double total = 0;
  for (const proto::Plan::Stage& stage : plan.stages()) {
    width = std::max<int>(width, modules(stage).size());
    total += seconds(stage);
  }
  absl::StrAppendFormat(&text, kRow, "stage", "partition", width, "modules", "parameters", "time", "");
  for (int index = 0; const proto::Plan::Stage& stage : plan.stages()) {
    absl::StrAppendFormat(&text, kRow, absl::StrCat(index++), absl::StrCat(stage.partition()), width, modules(stage),
                          proto::format_bytes(stage.parameter_bytes()),
                          total > 0 ? absl::StrFormat("%.0f%%", 100 * seconds(stage) / total) : "-",
                          kRecomputed[static_cast<int>(keeps_of(stage))]);
  }
}

void append_loss(const proto::Plan& plan, std::string& text) {
  if (!plan.forwards_first()) return;
  absl::StrAppend(&text, "Loss: it needs all forwards first, so ");
  if (plan.pipeline() != proto::Config::SIMPLE) {
    absl::StrAppendFormat(&text, "they run twice, which takes %s a step\n",
                          proto::format_seconds(plan.seconds().first_pass()));
    return;
  }
  std::vector<double> recomputing(plan.partitions());
  for (const proto::Plan::Stage& stage : plan.stages())
    recomputing[stage.partition()] += stage.recompute() ? plan.microbatches() * stage.forward_seconds() : 0;
  absl::StrAppendFormat(&text, "all microbatches are held, in %s on partition %d",
                        proto::format_bytes(plan.memory(fullest_partition(plan)).activations()),
                        fullest_partition(plan));
  const double seconds = std::ranges::max(recomputing);
  absl::StrAppend(&text, seconds > 0 ? ", and recomputing takes " + proto::format_seconds(seconds) + " a step" : "",
                  "\n");
}

void append_expectations(const proto::Plan& plan, std::string& text) {
  absl::StrAppend(&text, "Schedule: ", pipeline_name(plan), ", ",
                  counted(plan.microbatches(), "microbatch", "microbatches"));
  if (plan.pipeline() != proto::Config::SIMPLE && plan.active_microbatches() < plan.microbatches()) {
    absl::StrAppend(&text, ", at most ", plan.active_microbatches(), " active");
  }
  absl::StrAppendFormat(&text, "\nExpected: %s a step%s, and a peak of %s on partition %d\n",
                        proto::format_seconds(step_seconds(plan)), plan.forward_only() ? " of evaluation" : "",
                        proto::format_bytes(highest_peak(plan)), fullest_partition(plan));
  if (const double share = share_of_peak(plan, step_seconds(plan)); share > 0) {
    absl::StrAppendFormat(&text, "Speed: %s, and %.0f%% of the peak\n", describe_throughput(plan, step_seconds(plan)),
                          100 * share);
  }
  if (!plan.rates().empty()) absl::StrAppend(&text, printable(plan.rates()), "\n");
}

void append_tied(const proto::Plan& plan, std::string& text) {
  const Placement placement(plan);
  int tied = 0;
  for (int index = 0; index < plan.parameters_size(); ++index) {
    if (placement.holders(index).size() < 2 || ++tied > kMostTiedLines) continue;
    const proto::Plan::Parameter& parameter = plan.parameters(index);
    absl::StrAppendFormat(&text, "Tied: %s (%s) on partitions %s\n",
                          absl::Utf8SafeCHexEscape(absl::StrJoin(parameter.names(), " = ")),
                          proto::format_bytes(parameter.bytes()), absl::StrJoin(placement.holders(index), ", "));
  }
  if (tied > kMostTiedLines) absl::StrAppend(&text, "Tied: ", tied - kMostTiedLines, " more\n");
}

// Parameters that stay whole for one reason share a line.
void append_whole(const proto::Plan& plan, std::string& text) {
  std::map<std::string, std::vector<const proto::Plan::Parameter*>> by_reason;
  for (const proto::Plan::Parameter& parameter : plan.parameters()) {
    if (!parameter.why_whole().empty() && !parameter.names().empty())
      by_reason[parameter.why_whole()].push_back(&parameter);
  }
  for (const auto& [reason, parameters] : by_reason) {
    int64_t bytes = 0;
    for (const proto::Plan::Parameter* parameter : parameters) bytes += parameter->bytes();
    absl::StrAppendFormat(&text, "Whole: %s%s (%s), because %s\n",
                          absl::Utf8SafeCHexEscape(parameters.front()->names(0)),
                          parameters.size() > 1 ? absl::StrCat(" and ", parameters.size() - 1, " more") : "",
                          proto::format_bytes(bytes), absl::Utf8SafeCHexEscape(reason));
  }
  if (plan.whole_operators().empty()) return;
  absl::StrAppend(&text, "Whole: ", absl::Utf8SafeCHexEscape(absl::StrJoin(plan.whole_operators(), ", ")),
                  ", because no rule covers the way in which their inputs are split\n");
}

}  // namespace

std::string counted(int count, std::string_view one, std::string_view many) {
  return absl::StrCat(count, " ", count == 1 ? one : many);
}

std::string pipeline_name(const proto::Plan& plan) {
  return absl::AsciiStrToLower(proto::Config::Pipeline_Name(plan.pipeline()));
}

std::string to_string(const proto::Plan& plan) {
  std::string text = absl::StrCat("Plan: ", counted(plan.partitions(), "partition", "partitions"), " x ",
                                  counted(plan.replicas(), "replica", "replicas"));
  if (plan.tensor_parallel_degree() > 1)
    absl::StrAppend(&text, " x ", plan.tensor_parallel_degree(), " tensor-parallel ranks");
  if (plan.sharded_data_parallel_degree() > 1)
    absl::StrAppend(&text, ", sharded over ", plan.sharded_data_parallel_degree(), " replicas");
  text += "\n";
  append_stages(plan, text);
  append_tied(plan, text);
  append_whole(plan, text);
  append_loss(plan, text);
  append_expectations(plan, text);
  return text;
}

}  // namespace pipewright
