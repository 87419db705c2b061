#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <google/protobuf/json/json.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cli/command.h"
#include "cli/flags.h"
#include "cli/splits.h"
#include "partitioner/expectations.h"
#include "partitioner/table.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/file_bytes.h"
#include "proto/files.h"
#include "proto/limits.h"
#include "proto/units.h"
#include "report/html.h"

ABSL_FLAG(std::optional<int>, ranks_per_machine, std::nullopt, "number of ranks that share a machine (default: all)");
ABSL_FLAG(std::string, html, "", "file to write the report to");

namespace pipewright::cli {
namespace {

using Json = nlohmann::ordered_json;

Cluster cluster_for(const proto::Config& config) {
  if (!absl::GetFlag(FLAGS_n) && !config.has_partitions()) {
    throw Error("plan needs the size of the cluster. Give -n RANKS, or set partitions in --config.");
  }
  const int64_t needed = int64_t{config.partitions()} * std::max(config.tensor_parallel_degree(), 1);
  const int ranks =
      within("-n", absl::GetFlag(FLAGS_n).value_or(std::min<int64_t>(needed, INT32_MAX)), proto::kLargestJob);
  const int per_machine =
      within("--ranks-per-machine", absl::GetFlag(FLAGS_ranks_per_machine).value_or(ranks), proto::kLargestJob);
  Cluster cluster{.ranks = ranks};
  for (int rank = 0; rank < ranks; ++rank) cluster.machines.push_back(rank / per_machine);
  return cluster;
}

// Counts microbatches over all replicas. Here, ranks beyond the config's partitions are replicas even without ddp=true.
int64_t microbatches_in_step(const proto::Trace& trace, proto::Config config, int ranks) {
  if (config.has_partitions()) config.set_ddp(true);
  const int replicas = proto::replicas_of(proto::resolve(config, ranks), ranks);
  return config.has_microbatches() ? int64_t{config.microbatches()} * replicas : std::max(trace.microbatches(), 1);
}

int virtual_stages(const proto::Plan& plan) { return plan.stages_size() / plan.partitions(); }
int64_t recomputed_stages(const proto::Plan& plan) {
  return std::ranges::count_if(plan.stages(), &proto::Plan::Stage::recompute);
}

std::string outcome(const Split& split) {
  if (!split.plan) {
    const std::string& why = split.obstacle;
    return "impossible: " + why.substr(0, std::min(why.find(". "), why.find('\n')));
  }
  const proto::Plan& plan = *split.plan;
  return absl::StrFormat("%9s  %11s  %s%s%s", proto::format_seconds(step_seconds(plan)),
                         proto::format_bytes(highest_peak(plan)), pipeline_name(plan),
                         virtual_stages(plan) > 1 ? absl::StrCat(", ", virtual_stages(plan), " virtual stages") : "",
                         recomputed_stages(plan) > 0 ? ", recomputing" : "");
}

void print_text(std::span<const Split> splits, const Split& chosen) {
  absl::PrintF("  partitions  replicas  microbatches  step time  peak memory  schedule\n");
  for (const Split& split : splits) {
    absl::PrintF("%s %10d  %8d  %12d  %s\n", &split == &chosen ? "*" : " ", split.partitions, split.replicas,
                 split.microbatches, outcome(split));
  }
  if (!chosen.plan) return;
  absl::PrintF("\n* partitions=%d,%smicrobatches=%d\n%s\n", chosen.partitions, chosen.replicas > 1 ? "ddp=true," : "",
               chosen.microbatches, absl::StripTrailingAsciiWhitespace(to_string(*chosen.plan)));
}

Json to_json(const Split& split) {
  Json json = {{"partitions", split.partitions}, {"replicas", split.replicas}, {"microbatches", split.microbatches}};
  if (split.plan) {
    json.update({{"pipeline", pipeline_name(*split.plan)},
                 {"virtual_stages", virtual_stages(*split.plan)},
                 {"recomputed_stages", recomputed_stages(*split.plan)},
                 {"step_seconds", step_seconds(*split.plan)},
                 {"peak_bytes", highest_peak(*split.plan)}});
  } else {
    json["impossible"] = split.obstacle;
  }
  return json;
}

void print_json(std::span<const Split> splits, const Split& chosen) {
  Json json = {{"splits", Json::array()}, {"chosen", to_json(chosen)}, {"plan", nullptr}};
  for (const Split& split : splits) json["splits"].push_back(to_json(split));
  if (chosen.plan) {
    std::string plan;
    const absl::Status status =
        google::protobuf::json::MessageToJsonString(*chosen.plan, &plan,
                                                    {.always_print_fields_with_no_presence = true,
                                                     .preserve_proto_field_names = true,
                                                     .unquote_int64_if_possible = true});
    if (!status.ok())
      throw Error(absl::StrCat("cannot write the plan as JSON: ", status.message(), ". Leave out --json."));
    json["plan"] = Json::parse(plan);
  }
  absl::PrintF("%s\n", json.dump(2, ' ', false, Json::error_handler_t::replace));
}

int run_plan(const Arguments& arguments) {
  if (arguments.operands.size() != 1) {
    throw Error(
        "plan needs one trace, as in `pipewright plan report/trace.pb -n 8`. A run with report_dir set writes it.");
  }
  const proto::Trace trace = proto::load_trace(arguments.operands[0]);
  proto::Config config = read_config();
  config.clear_plan_file();
  if (!config.has_tensor_parallel_degree() && trace.tensor_parallel_degree() > 1)
    config.set_tensor_parallel_degree(trace.tensor_parallel_degree());
  const Cluster cluster = cluster_for(config);
  const std::vector<Split> splits =
      rank_splits(trace, config, cluster, microbatches_in_step(trace, config, cluster.ranks));
  const Split& chosen =
      config.has_partitions() ? *std::ranges::find(splits, config.partitions(), &Split::partitions) : splits.front();

  (absl::GetFlag(FLAGS_json) ? print_json : print_text)(splits, chosen);
  if (!chosen.plan) {
    // With no split named, the one with the most partitions is the nearest to fitting.
    const Split& failed = config.has_partitions() ? chosen : splits.back();
    throw Error(absl::StrCat("no plan for partitions=", failed.partitions, ": ", failed.obstacle));
  }
  if (const std::string file = absl::GetFlag(FLAGS_output); !file.empty()) proto::save(*chosen.plan, file);
  if (const std::string file = absl::GetFlag(FLAGS_html); !file.empty()) {
    proto::write_file(file, html_report(*chosen.plan, nullptr));
  }
  return 0;
}

}  // namespace

Command plan_command() {
  return {
      .name = "plan",
      .summary = "Plan a saved trace for any cluster, with no devices",
      .usage = "TRACE [--config CONFIG] [-n N] [FLAGS]",
      .details =
          "Ranks every split of N ranks into partitions and replicas, for the same microbatches in all. Then\n"
          "prints the plan for the config's partitions, or for the fastest split if it names none. N defaults\n"
          "to those partitions. --output saves that plan, for plan_file.",
      .flags = {{FLAGS_config, "CONFIG"},
                {FLAGS_n, "N"},
                {FLAGS_ranks_per_machine, "N"},
                {FLAGS_html, "FILE"},
                {FLAGS_output, "FILE"},
                {FLAGS_json}},
      .flags_follow_operands = true,
      .run = run_plan,
  };
}

}  // namespace pipewright::cli
