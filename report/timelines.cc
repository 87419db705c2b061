#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>

#include "partitioner/expectations.h"
#include "report/sections.h"
#include "report/spans.h"
#include "scheduler/picture.h"
#include "scheduler/simulator.h"

namespace pipewright {
namespace {

double milliseconds(double seconds) { return 1e3 * seconds; }

Picture predicted_picture(const proto::Plan& plan) {
  const Workload workload = workload_of(plan);
  const Simulation simulation = simulate(workload, generate(workload, schedule_options(plan)));
  const double recorded = milliseconds(plan.seconds().record());
  const double started = recorded + milliseconds(plan.seconds().first_pass());
  const double computed = started + milliseconds(simulation.step_time);
  const double reduced = computed + milliseconds(plan.seconds().reduce());
  const double updated = reduced + milliseconds(plan.seconds().update());

  Picture picture = picture_of(simulation);
  picture.title = absl::StrFormat("Predicted, with a bubble rate of %.1f%%", 100 * simulation.bubble_rate);
  picture.length = updated;
  picture.unit = " ms";
  for (Picture::Row& row : picture.rows) {
    for (TimedAction& timed : row.actions) {
      timed.start = started + milliseconds(timed.start);
      timed.finish = started + milliseconds(timed.finish);
    }
    row.chores = {{"record", 0, recorded}, {"reduce", computed, reduced}, {"update", reduced, updated}};
    if (started > recorded) row.chores.push_back({"first pass", recorded, started});
  }
  return picture;
}

// Draws the first replica, whose rows match the prediction's.
Picture measured_picture(const proto::Plan& plan, const proto::Run& run) {
  Picture picture{.title = plan.replicas() > 1 ? "Measured, on replica 0" : "Measured",
                  .length = milliseconds(run.step_seconds()),
                  .unit = " ms"};
  for (const proto::Run::Rank* rank : ranks_in_order(run)) {
    if (rank->replica() != 0) continue;
    Picture::Row& row = picture.rows.emplace_back(Picture::Row{absl::StrCat("rank ", rank->rank())});
    for (const proto::Run::Span& span : rank->spans()) {
      const double start = milliseconds(span.start());
      const double finish = milliseconds(span.finish());
      picture.length = std::max(picture.length, finish);
      if (const std::optional<Action> action = action_of(span)) {
        row.actions.push_back({*action, start, finish});
      } else {
        row.chores.push_back({kind_name(span), start, finish});
      }
    }
  }
  return picture;
}

}  // namespace

std::string timelines_section(const proto::Plan& plan, const proto::Run* measured) {
  constexpr std::string_view kHeading = "<h2>Schedule</h2>\n";
  Picture predicted = predicted_picture(plan);
  if (!measured) return absl::StrCat(kHeading, to_svg(predicted));

  Picture actual = measured_picture(plan, *measured);
  predicted.length = actual.length = std::max(predicted.length, actual.length);
  for (size_t row = 0; row < std::min(predicted.rows.size(), actual.rows.size()); ++row) {
    predicted.rows[row].label = actual.rows[row].label;
  }
  return absl::StrCat(kHeading, to_svg(predicted), to_svg(actual));
}

}  // namespace pipewright
