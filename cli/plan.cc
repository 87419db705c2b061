#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <algorithm>

#include "cli/command.h"
#include "cli/flags.h"
#include "cli/plan_output.h"
#include "cli/plan_source.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/file_bytes.h"
#include "proto/files.h"
#include "proto/limits.h"
#include "proto/profiles.h"
#include "proto/units.h"
#include "report/html.h"

ABSL_FLAG(std::string, hardware, "", "hardware profile: a100, h100, h200, or a file");
ABSL_FLAG(std::optional<int>, ranks_per_machine, std::nullopt,
          "number of ranks that share a machine (default: the hardware's, or all)");
ABSL_FLAG(std::string, html, "", "file to write the report to");

namespace pipewright::cli {
namespace {

using proto::Config;

int ranks_for(const Config& config) {
  if (!absl::GetFlag(FLAGS_n) && !config.has_partitions()) {
    throw Error("plan needs the size of the cluster. Give -n RANKS, or set partitions in --config.");
  }
  const int64_t needed = int64_t{config.partitions()} * std::max(config.tensor_parallel_degree(), 1) *
                         std::max(config.sharded_data_parallel_degree(), 1);
  return within("-n", absl::GetFlag(FLAGS_n).value_or(std::min<int64_t>(needed, INT32_MAX)), proto::kLargestJob);
}

Cluster cluster_of(const proto::Hardware& hardware, int ranks) {
  const int usual = hardware.ranks_per_machine() > 0 ? std::min(hardware.ranks_per_machine(), ranks) : ranks;
  const int per_machine =
      within("--ranks-per-machine", absl::GetFlag(FLAGS_ranks_per_machine).value_or(usual), proto::kLargestJob);
  Cluster cluster{.ranks = ranks, .memory_bytes = proto::parse_bytes(hardware.memory()).value_or(0), .uses_nccl = true};
  for (int rank = 0; rank < ranks; ++rank) cluster.machines.push_back(rank / per_machine);
  return cluster;
}

proto::Trace trace_for(const Arguments& arguments, Config config) {
  constexpr int64_t kMostTokens = 1 << 27;
  const std::string model = absl::GetFlag(FLAGS_model);
  const std::optional<int> length = absl::GetFlag(FLAGS_sequence_length);
  const std::optional<int> rows = absl::GetFlag(FLAGS_batch_size);
  if (arguments.operands.size() != (model.empty() ? 1 : 0)) {
    throw Error(
        "plan needs one trace, as in `pipewright plan report/trace.pb -n 8`, or else --model. pw.trace makes a "
        "trace, and so does a run with report_dir set.");
  }
  if (model.empty() && (length || rows))
    throw Error(
        "a trace cannot answer for another --sequence-length or --batch-size. Trace that batch, or use --model.");
  if (model.empty()) return proto::load_trace(arguments.operands[0]);

  if (!length || !rows)
    throw Error("--model needs --sequence-length, and the --batch-size of a step over all replicas.");
  const int64_t tokens = within("--sequence-length", *length, kMostTokens);
  const ModelRequest request{model, tokens, within("--batch-size", *rows, kMostTokens / tokens, " at this length"),
                             ranks_for(config)};
  if (!config.has_layout()) config.set_layout(Config::Layout::AUTO);
  // What is wrong with these is found before Python has started.
  if (!config.hardware().empty()) proto::find_hardware(config.hardware());
  if (config.layout() == Config::Layout::AUTO) proto::resolve(config, request.ranks);
  return trace_model(request, config);
}

int run_plan(const Arguments& arguments) {
  Config config = read_config();
  config.clear_plan_file();
  if (const std::string name = absl::GetFlag(FLAGS_hardware); !name.empty()) proto::set_field(config, "hardware", name);
  proto::Trace trace = trace_for(arguments, config);
  config = reconcile(trace, config);
  if (!config.has_tensor_parallel_degree() && trace.tensor_parallel_degree() > 1)
    config.set_tensor_parallel_degree(trace.tensor_parallel_degree());
  const Cluster cluster = cluster_of(trace.hardware(), ranks_for(config));

  const bool is_auto = config.layout() == Config::Layout::AUTO;
  if (is_auto && (trace.depends_on_microbatches() || trace.depends_on_replicas())) {
    absl::FPrintF(stderr,
                  "pipewright: %s would change this step's result, so there are only as many as the config asks for.\n",
                  trace.depends_on_microbatches() ? "more microbatches or replicas" : "replicas");
  }
  const std::vector<Option> options = (is_auto ? rank_layouts : rank_splits)(std::move(trace), config, cluster);
  const auto partitions_of = [](const Option& option) { return option.config.partitions(); };
  const bool is_named = !is_auto && config.has_partitions();
  const Option& chosen = is_named ? *std::ranges::find(options, config.partitions(), partitions_of) : options.front();
  (absl::GetFlag(FLAGS_json) ? print_json : print_text)(options, chosen);
  if (!chosen.plan) {
    // Among splits, the one with the most partitions is the nearest to fitting.
    const Option& failed = is_named || is_auto ? chosen : options.back();
    throw Error(absl::StrCat("no plan for partitions=", partitions_of(failed), ": ", failed.obstacle));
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
      .summary = "Lay out a model on any cluster, with no devices",
      .usage =
          "TRACE [-n N] [FLAGS]\n       pipewright plan --model NAME --sequence-length N --batch-size N -n N [FLAGS]",
      .details =
          "--model is a Hugging Face folder or hub name, of which only config.json is read. Under layout=auto, which\n"
          "--model implies, it ranks the best layouts that keep what the config sets. Otherwise it ranks every split\n"
          "of N ranks into partitions and replicas, and chooses that of the config's partitions if it names any. It\n"
          "then prints the chosen config and its plan. --output saves that plan, for plan_file.",
      .flags = {{FLAGS_n, "N"},
                {FLAGS_hardware, "NAME"},
                {FLAGS_ranks_per_machine, "N"},
                {FLAGS_config, "CONFIG"},
                {FLAGS_model, "NAME"},
                {FLAGS_sequence_length, "N"},
                {FLAGS_batch_size, "N"},
                {FLAGS_html, "FILE"},
                {FLAGS_output, "FILE"},
                {FLAGS_json}},
      .flags_follow_operands = true,
      .run = run_plan,
  };
}

}  // namespace pipewright::cli
