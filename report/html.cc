#include "report/html.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>
#include <vector>

#include "partitioner/expectations.h"
#include "partitioner/table.h"
#include "report/page.h"
#include "report/sections.h"
#include "scheduler/markup.h"

namespace pipewright {
namespace {

using Span = proto::Run::Span;

std::string introduction(const proto::Plan& plan, const proto::Run* measured) {
  std::string layout = absl::StrCat(counted(plan.partitions(), "partition", "partitions"), " × ",
                                    counted(plan.replicas(), "replica", "replicas"));
  if (plan.tensor_parallel_degree() > 1)
    absl::StrAppend(&layout, " × ", plan.tensor_parallel_degree(), " tensor-parallel ranks");
  if (plan.sharded_data_parallel_degree() > 1)
    absl::StrAppend(&layout, ", sharded over ", plan.sharded_data_parallel_degree(), " replicas");
  return absl::StrFormat(
      "<p>%s, %s, %s, pipeline %s%s. %s</p>\n<p>%s</p>\n", layout, counted(plan.stages_size(), "stage", "stages"),
      counted(plan.microbatches(), "microbatch", "microbatches"), pipeline_name(plan),
      plan.forward_only() ? ", forwards only" : "",
      measured ? absl::StrCat("Measurements are of step ", measured->step(), ".") : "All figures are predictions.",
      plan.rates().empty() ? "The plan does not say where its rates came from." : escape_markup(plan.rates()));
}

// A step's work is taken to be that of the step that was planned for.
std::string speed_rows(const proto::Plan& plan, const proto::Run* measured) {
  std::string html;
  const auto add = [&](const std::string& name, auto format) {
    std::vector<std::string> cells = {name, format(step_seconds(plan))};
    if (measured) cells.insert(cells.end(), {format(measured->step_seconds()), ""});
    html += table_row(cells);
  };
  if (plan.rows() > 0) {
    add(absl::StrCat(plan.tokens() > 0 ? "tokens" : "rows", " a second on each rank"),
        [&](double seconds) { return absl::StrFormat("%.0f", throughput(plan, seconds)); });
  }
  if (plan.peak_flops_per_second() > 0)
    add("share of the peak",
        [&](double seconds) { return absl::StrFormat("%.1f%%", 100 * share_of_peak(plan, seconds)); });
  return html;
}

// A part of the step ends when its last rank is done, so that the parts add up.
proto::Plan::Seconds measured_parts(const proto::Run& run) {
  double recorded = 0;
  double computed = 0;
  double reduced = 0;
  for (const proto::Run::Rank& rank : run.ranks()) {
    for (const Span& span : rank.spans()) {
      if (span.kind() == Span::UPDATE) continue;
      if (span.kind() == Span::RECORD) recorded = std::max(recorded, span.finish());
      if (span.kind() != Span::REDUCE) computed = std::max(computed, span.finish());
      reduced = std::max(reduced, span.finish());
    }
  }
  proto::Plan::Seconds parts;
  parts.set_record(recorded);
  parts.set_pipeline(computed - recorded);
  parts.set_reduce(reduced - computed);
  parts.set_update(std::max(run.step_seconds() - reduced, 0.0));
  return parts;
}

std::string step_section(const proto::Plan& plan, const proto::Run* measured) {
  const proto::Run& run = measured ? *measured : proto::Run::default_instance();
  const proto::Plan::Seconds parts = measured_parts(run);
  std::vector<std::string> heads = {"", "predicted"};
  if (measured) heads.insert(heads.end(), {"measured", ""});
  const auto row = [&](const std::string& name, double predicted, double actual) {
    std::vector<std::string> cells = {name, format_duration(predicted)};
    if (measured) cells.insert(cells.end(), {format_duration(actual), deviation(actual, predicted)});
    return table_row(cells);
  };
  return absl::StrCat("<h2>Step time</h2>\n<table class=\"parts\">\n", header_row(heads),
                      row("record the microbatches", plan.seconds().record(), parts.record()),
                      row("run the pipeline", plan.seconds().pipeline(), parts.pipeline()),
                      row("finish summing gradients", plan.seconds().reduce(), parts.reduce()),
                      row("update", plan.seconds().update(), parts.update()),
                      row("<b>whole step</b>", step_seconds(plan), run.step_seconds()), speed_rows(plan, measured),
                      "</table>\n");
}

}  // namespace

std::string html_report(const proto::Plan& plan, const proto::Run* measured) {
  return page(
      "Pipewright report",
      absl::StrCat(introduction(plan, measured), step_section(plan, measured), measured ? loss_section(*measured) : "",
                   timelines_section(plan, measured), stages_section(plan, measured), memory_section(plan, measured)));
}

}  // namespace pipewright
