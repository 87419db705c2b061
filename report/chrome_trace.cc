#include "report/chrome_trace.h"

#include <absl/strings/str_format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "partitioner/expectations.h"
#include "report/spans.h"

namespace pipewright {
namespace {

using Json = nlohmann::ordered_json;

// Whole microseconds add up exactly. Fractions can make neighbours overlap, and a viewer drops those.
int64_t microseconds(double seconds) { return std::llround(1e6 * seconds); }

Json metadata(int rank, std::string_view name, std::string_view key, const Json& value) {
  return {{"ph", "M"}, {"pid", rank}, {"tid", 0}, {"name", name}, {"args", {{key, value}}}};
}

Json event(int rank, const proto::Run::Span& span) {
  const std::optional<Action> action = action_of(span);
  const int64_t start = microseconds(span.start());
  Json event = {{"ph", "X"},
                {"pid", rank},
                {"tid", 0},
                {"name", action ? to_string(*action) : kind_name(span)},
                {"cat", kind_name(span)},
                {"ts", start},
                {"dur", microseconds(span.finish()) - start}};
  if (action) event["args"] = {{"stage", span.stage()}, {"microbatch", span.microbatch()}};
  return event;
}

}  // namespace

std::string chrome_trace(const proto::Plan& plan, const proto::Run& run) {
  Json events = Json::array();
  Json expected_peaks = Json::array();
  Json measured_peaks = Json::array();
  for (const proto::Run::Rank* rank : ranks_in_order(run)) {
    const int id = rank->rank();
    events.push_back(
        metadata(id, "process_name", "name",
                 absl::StrFormat("rank %d (partition %d, replica %d)", id, rank->partition(), rank->replica())));
    events.push_back(metadata(id, "process_sort_index", "sort_index", id));
    events.push_back(metadata(id, "thread_name", "name", "rank"));  // Perfetto appends the number.
    for (const proto::Run::Span& span : rank->spans()) events.push_back(event(id, span));
    expected_peaks.push_back(peak_bytes(plan.memory().at(rank->partition())));
    measured_peaks.push_back(rank->peak_bytes());
  }
  const Json summary = {{"step", run.step()},
                        {"expected_step_seconds", step_seconds(plan)},
                        {"measured_step_seconds", run.step_seconds()},
                        {"expected_peak_bytes", expected_peaks},
                        {"measured_peak_bytes", measured_peaks}};
  return Json{{"otherData", summary}, {"displayTimeUnit", "ms"}, {"traceEvents", std::move(events)}}.dump() + "\n";
}

}  // namespace pipewright
