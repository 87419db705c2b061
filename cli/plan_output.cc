#include "cli/plan_output.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <google/protobuf/json/json.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "partitioner/expectations.h"
#include "partitioner/table.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/units.h"

namespace pipewright::cli {
namespace {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

int tensor_ranks(const Option& option) { return std::max(option.config.tensor_parallel_degree(), 1); }
int shards(const Option& option) { return std::max(option.config.sharded_data_parallel_degree(), 1); }
int virtual_stages(const proto::Plan& plan) { return plan.stages_size() / plan.partitions(); }

int64_t recomputed_stages(const proto::Plan& plan) {
  return std::ranges::count_if(plan.stages(), &proto::Plan::Stage::recompute);
}

// A job finds its own device, and the recording settings at their defaults would only be noise.
std::string settings_to_paste(proto::Config config) {
  config.clear_device();
  if (!config.bf16()) config.clear_bf16();
  if (!config.fp16()) config.clear_fp16();
  if (config.rewrites()) config.clear_rewrites();
  if (config.skip_rewrites().empty()) config.clear_skip_rewrites();
  if (config.loss_scope() == proto::Config::BATCH) config.clear_loss_scope();
  return proto::to_settings(config);
}

std::string remarks(const Option& option, const proto::Plan& plan) {
  const bool on_gpu = option.config.device() == proto::Config::GPU;
  return absl::StrCat(pipeline_name(plan),
                      virtual_stages(plan) > 1 ? absl::StrCat(", ", virtual_stages(plan), " virtual stages") : "",
                      recomputed_stages(plan) > 0 ? ", recomputing" : "",
                      option.config.shard_optimizer_state() ? ", sharded state" : "",
                      on_gpu && option.config.offload_optimizer() ? ", offloaded state" : "",
                      on_gpu && option.config.offload_activations() ? ", offloaded activations" : "");
}

Row row_of(const Option& option) {
  Row row{absl::StrCat(option.config.partitions()), absl::StrCat(option.replicas), absl::StrCat(tensor_ranks(option)),
          absl::StrCat(shards(option)), absl::StrCat(option.config.microbatches())};
  if (!option.plan) {
    const std::string& why = option.obstacle;
    row.push_back("impossible: " + why.substr(0, std::min(why.find(". "), why.find('\n'))));
    return row;
  }
  const proto::Plan& plan = *option.plan;
  const double seconds = step_seconds(plan);
  const double share = share_of_peak(plan, seconds);
  const proto::Plan::Memory& memory = plan.memory(fullest_partition(plan));
  row.insert(row.end(), {proto::format_seconds(seconds),
                         plan.rows() > 0 ? absl::StrFormat("%.0f", throughput(plan, seconds)) : "-",
                         share > 0 ? absl::StrFormat("%.1f%%", 100 * share) : "-"});
  for (const int64_t bytes : {peak_bytes(memory), memory.parameters(), memory.gradients(), memory.optimizer(),
                              memory.activations() + memory.known()})
    row.push_back(proto::format_bytes(bytes));
  row.push_back(remarks(option, plan));
  return row;
}

// The last cell of a row runs on, and the others are aligned to the right.
void print_table(std::span<const Row> rows, size_t marked) {
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i + 1 < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const Row& row : rows) {
    std::string line = &row == &rows[marked] ? "*" : " ";
    for (size_t i = 0; i + 1 < row.size(); ++i) absl::StrAppendFormat(&line, " %*s ", widths[i], row[i]);
    absl::PrintF("%s %s\n", line, row.back());
  }
}

Json to_json(const Option& option) {
  Json json = {{"partitions", option.config.partitions()},       {"replicas", option.replicas},
               {"microbatches", option.config.microbatches()},   {"tensor_parallel_degree", tensor_ranks(option)},
               {"sharded_data_parallel_degree", shards(option)}, {"config", settings_to_paste(option.config)}};
  if (!option.plan) {
    json["impossible"] = option.obstacle;
    return json;
  }
  const proto::Plan& plan = *option.plan;
  const double seconds = step_seconds(plan);
  const proto::Plan::Memory& memory = plan.memory(fullest_partition(plan));
  json.update({{"pipeline", pipeline_name(plan)},
               {"virtual_stages", virtual_stages(plan)},
               {"recomputed_stages", recomputed_stages(plan)},
               {"step_seconds", seconds},
               {"peak_bytes", highest_peak(plan)},
               {"memory",
                {{"parameters", memory.parameters()},
                 {"gradients", memory.gradients()},
                 {"optimizer", memory.optimizer()},
                 {"known", memory.known()},
                 {"activations", memory.activations()}}}});
  if (plan.rows() > 0) json[plan.tokens() > 0 ? "tokens_per_second" : "rows_per_second"] = throughput(plan, seconds);
  if (const double share = share_of_peak(plan, seconds); share > 0) json["share_of_peak"] = share;
  return json;
}

}  // namespace

void print_text(std::span<const Option> options, const Option& chosen) {
  const bool has_tokens = !options.front().plan || options.front().plan->tokens() > 0;
  std::vector<Row> rows{{"partitions", "replicas", "tensor", "shards", "microbatches", "step time",
                         has_tokens ? "tokens/s/rank" : "rows/s/rank", "of peak", "peak memory", "weights", "gradients",
                         "optimizer", "activations", "schedule"}};
  std::ranges::transform(options, std::back_inserter(rows), row_of);
  print_table(rows, 1 + (&chosen - options.data()));
  if (!chosen.plan) return;
  const proto::Plan& plan = *chosen.plan;
  absl::PrintF("\n* %s\n%s", settings_to_paste(chosen.config), to_string(plan));
  if (const double share = plan.seconds().record() / step_seconds(plan);
      share > 0.03 && plan.microbatches() > 2 && !chosen.config.static_mode()) {
    absl::PrintF(
        "Recording takes %.0f%% of the step. static_mode=true saves most of that, and may favour another layout.\n",
        100 * share);
  }
}

void print_json(std::span<const Option> options, const Option& chosen) {
  Json json = {{"splits", Json::array()}, {"chosen", to_json(chosen)}, {"plan", nullptr}};
  for (const Option& option : options) json["splits"].push_back(to_json(option));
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

}  // namespace pipewright::cli
