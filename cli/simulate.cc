#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/flags.h"
#include "pipewright/error.h"
#include "proto/file_bytes.h"
#include "proto/limits.h"
#include "scheduler/generators.h"
#include "scheduler/picture.h"
#include "scheduler/simulator.h"

ABSL_FLAG(std::optional<int>, partitions, std::nullopt, "number of ranks in the pipeline");
ABSL_FLAG(int, microbatches, 1, "number of microbatches in a step");
ABSL_FLAG(std::string, pipeline, "auto", "order: simple, interleaved, zero_bubble, or auto for the fastest");
ABSL_FLAG(std::optional<int>, virtual_stages, std::nullopt, "number of stages a rank (default: 1; up to 4 under auto)");
ABSL_FLAG(std::optional<int>, active_microbatches, std::nullopt,
          "cap on a rank's live microbatches (default: partitions + 2)");
ABSL_FLAG(double, forward, 1, "time of a forward");
ABSL_FLAG(double, backward_input, 1, "time of the inputs' gradients");
ABSL_FLAG(double, backward_weight, 1, "time of the weights' gradients");
ABSL_FLAG(double, latency, 0, "time of a message between two ranks");
ABSL_FLAG(double, deferred_share, 0.5, "share of a microbatch that its deferred weight gradients hold");
ABSL_FLAG(std::string, svg, "", "file to draw the timeline in");

namespace pipewright::cli {
namespace {

constexpr int kTerminalColumns = 120;

struct NamedOrder {
  std::string_view name;
  Order order;
};
// Under auto, the earlier one wins a tie.
constexpr NamedOrder kOrders[] = {
    {"interleaved", Order::kInterleaved}, {"zero_bubble", Order::kZeroBubble}, {"simple", Order::kSimple}};

struct Result {
  NamedOrder pipeline;
  int virtual_stages;
  Simulation simulation;

  double peak_microbatches() const {
    return std::ranges::max(simulation.ranks, {}, &Simulation::Rank::peak_microbatches).peak_microbatches;
  }
};

double amount(std::string_view flag, double value, double most = 1e12) {
  if (value >= 0 && value <= most) return value;
  throw Error(absl::StrCat(flag, " must be from 0 to ", most, ", not ", value, "."));
}

std::span<const NamedOrder> orders_to_try() {
  const std::string name = absl::StrReplaceAll(absl::AsciiStrToLower(absl::GetFlag(FLAGS_pipeline)), {{"-", "_"}});
  if (name == "auto") return kOrders;
  const NamedOrder* found = std::ranges::find(kOrders, name, &NamedOrder::name);
  if (found != std::end(kOrders)) return {found, 1};
  throw Error(absl::StrCat("there is no pipeline ", name, ". Choose one of auto, simple, interleaved, zero_bubble."));
}

// Returns the workload of a chain of equal stages.
Workload chain(Order order, int ranks, int virtual_stages, int microbatches) {
  constexpr int64_t kKept = 1 << 30;
  Workload::Stage stage{
      .forward = amount("--forward", absl::GetFlag(FLAGS_forward)) / virtual_stages,
      .backward_input = amount("--backward-input", absl::GetFlag(FLAGS_backward_input)) / virtual_stages,
      .backward_weight = amount("--backward-weight", absl::GetFlag(FLAGS_backward_weight)) / virtual_stages,
      .bytes = {
          .kept = kKept,
          .weight_kept = std::llround(kKept * amount("--deferred-share", absl::GetFlag(FLAGS_deferred_share), 1))}};
  if (stage.forward + stage.backward_input + stage.backward_weight == 0) {
    throw Error("there is no work to schedule. Set --forward, --backward-input or --backward-weight above 0.");
  }
  const double latency = amount("--latency", absl::GetFlag(FLAGS_latency));
  std::vector<Workload::Stage> stages;
  std::vector<Workload::Transfer> transfers;
  for (int i = 0; i < ranks * virtual_stages; ++i) {
    stage.rank = rank_of_stage(order, i, ranks);
    const Workload::Message message{.seconds = i > 0 && stages.back().rank != stage.rank ? latency : 0};
    if (i > 0) transfers.push_back({{i - 1, i}, message, message});
    stages.push_back(stage);
  }
  return {ranks, std::move(stages), std::move(transfers), microbatches};
}

Result shortest_step(int ranks) {
  constexpr int64_t kMost = proto::kLargestStep / 8;
  const std::span<const NamedOrder> orders = orders_to_try();
  const bool is_auto = orders.size() > 1;
  const std::optional<int> given_stages = absl::GetFlag(FLAGS_virtual_stages);
  const std::optional<int> given_cap = absl::GetFlag(FLAGS_active_microbatches);
  const int cap = within("--active-microbatches", given_cap.value_or(ranks + 2), kMost);
  const int fewest = within("--virtual-stages", given_stages.value_or(1), proto::kMostStagesOnARank);
  const int most = given_stages.value_or(is_auto ? proto::kMostAutoStagesOnARank : 1);
  const int microbatches =
      within("--microbatches", absl::GetFlag(FLAGS_microbatches), kMost / (ranks * most), " for so many stages");

  std::optional<Result> best;
  for (int virtual_stages = fewest; virtual_stages <= most; ++virtual_stages) {
    for (const NamedOrder& pipeline : orders) {
      // The simple order ignores the cap.
      if (is_auto && pipeline.order == Order::kSimple && microbatches > cap) continue;
      const Workload workload = chain(pipeline.order, ranks, virtual_stages, microbatches);
      Simulation simulation = simulate(workload, generate(workload, {pipeline.order, cap}));
      if (!simulation.fault.empty()) throw Error("the schedule is faulty, which is a bug: " + simulation.fault);
      if (best && simulation.step_time >= best->simulation.step_time * (1 - 1e-9)) continue;
      best = {pipeline, virtual_stages, std::move(simulation)};
    }
  }
  return *std::move(best);
}

int run_simulate(const Arguments& arguments) {
  const std::optional<int> partitions = absl::GetFlag(FLAGS_partitions);
  if (!partitions || !arguments.operands.empty()) {
    throw Error(
        "simulate needs --partitions and takes only flags, as in `pipewright simulate --partitions 4 --microbatches "
        "8`.");
  }
  const Result result = shortest_step(within("--partitions", *partitions, 4096));
  const Simulation& simulation = result.simulation;
  Picture picture = picture_of(simulation);
  picture.title =
      absl::StrFormat("pipeline=%s, partitions=%d, virtual_stages=%d, microbatches=%d", result.pipeline.name,
                      *partitions, result.virtual_stages, absl::GetFlag(FLAGS_microbatches));
  if (const std::string file = absl::GetFlag(FLAGS_svg); !file.empty()) proto::write_file(file, to_svg(picture));

  if (absl::GetFlag(FLAGS_json)) {
    const nlohmann::ordered_json json = {{"pipeline", result.pipeline.name},
                                         {"virtual_stages", result.virtual_stages},
                                         {"bubble_rate", simulation.bubble_rate},
                                         {"step_time", simulation.step_time},
                                         {"peak_microbatches", result.peak_microbatches()}};
    absl::PrintF("%s\n", json.dump(2));
    return 0;
  }
  absl::PrintF("%s\nstep time          %g\nbubble rate        %.4f\npeak microbatches  %g\n", picture.title,
               simulation.step_time, simulation.bubble_rate, result.peak_microbatches());
  if (const auto text = to_text(picture, kTerminalColumns)) absl::PrintF("\n%s", *text);
  return 0;
}

}  // namespace

Command simulate_command() {
  return {
      .name = "simulate",
      .summary = "Time and draw a schedule on equal stages",
      .usage = "--partitions N [FLAGS]",
      .details =
          "Times are in any one unit, for one microbatch through a rank's whole share of the model. In the timeline,\n"
          "F is a forward, B a backward, I its inputs' part and W its weights' part, each with its microbatch.",
      .flags = {{FLAGS_partitions, "N"},
                {FLAGS_microbatches, "N"},
                {FLAGS_pipeline, "NAME"},
                {FLAGS_virtual_stages, "N"},
                {FLAGS_active_microbatches, "N"},
                {FLAGS_forward, "TIME"},
                {FLAGS_backward_input, "TIME"},
                {FLAGS_backward_weight, "TIME"},
                {FLAGS_latency, "TIME"},
                {FLAGS_deferred_share, "SHARE"},
                {FLAGS_svg, "FILE"},
                {FLAGS_json}},
      .run = run_simulate,
  };
}

}  // namespace pipewright::cli
