#include "partitioner/saved_plan.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/str_cat.h>

#include <algorithm>
#include <tuple>

#include "partitioner/expectations.h"
#include "partitioner/rank_share.h"
#include "partitioner/table.h"
#include "pipewright/error.h"
#include "proto/files.h"
#include "proto/settings.h"
#include "proto/units.h"

namespace pipewright {
namespace {

using proto::Config;

// Describes how the plan conflicts with the config, or returns an empty string if it does not.
std::string conflict(const proto::Plan& plan, const Config& config) {
  if (plan.partitions() != config.partitions()) {
    return absl::StrCat("has ", plan.partitions(), " partitions, but the job has ", config.partitions());
  }
  for (const auto& [name, saved, asked] :
       {std::tuple("tensor_parallel_degree", plan.tensor_parallel_degree(), config.tensor_parallel_degree()),
        {"sharded_data_parallel_degree", plan.sharded_data_parallel_degree(), config.sharded_data_parallel_degree()}}) {
    if (std::max(saved, 1) != asked)
      return absl::StrCat("has ", name, "=", std::max(saved, 1), ", but the job has ", asked);
  }
  if (config.pipeline() != Config::AUTO && config.pipeline() != plan.pipeline()) {
    return absl::StrCat("has pipeline=", pipeline_name(plan), ", but the config names another");
  }
  if (config.has_virtual_stages() && config.virtual_stages() * plan.partitions() != plan.stages_size()) {
    return absl::StrCat("has ", plan.stages_size(),
                        " stages, but the config has virtual_stages=", config.virtual_stages());
  }
  const auto recomputing = std::ranges::count_if(plan.stages(), &proto::Plan::Stage::recompute);
  if ((config.recompute() == Config::Recompute::NEVER && recomputing > 0) ||
      (config.recompute() == Config::Recompute::ALWAYS && recomputing < plan.stages_size())) {
    return absl::StrCat("recomputes ", recomputing, " of its stages, which is not what the config's recompute says");
  }
  const int64_t peak = highest_peak(plan);
  if (config.has_memory_limit() && peak > proto::parse_bytes(config.memory_limit()).value()) {
    return absl::StrCat("needs ", proto::format_bytes(peak), " on one rank, which is over the memory_limit");
  }
  return "";
}

}  // namespace

proto::Plan reuse_plan(const proto::Trace& trace, const Config& resolved, int ranks, bool training) {
  proto::Plan plan = proto::load_plan(resolved.plan_file());
  const auto refuse = [&](std::string_view why, std::string_view remedy) {
    throw Error(absl::StrCat("the plan in ", resolved.plan_file(), " ", why, ". ", remedy));
  };
  if (const std::string why = conflict(plan, resolved); !why.empty()) {
    refuse(why, "Change the config to match, or remove plan_file.");
  }
  if (training && plan.forward_only()) {
    refuse("was made for evaluation alone", "Save it after train_step or prepare, or remove plan_file.");
  }

  constexpr std::string_view kOtherModel = "It was made for another model: remove plan_file to plan afresh.";
  const auto saved = std::move(*plan.mutable_parameters());
  plan.clear_parameters();
  absl::flat_hash_map<std::string_view, const proto::Plan::Parameter*> by_name;
  for (const proto::Plan::Parameter& parameter : saved) {
    for (const std::string& name : parameter.names()) by_name[name] = &parameter;
  }
  for (const proto::Trace::Parameter& parameter : trace.parameters()) {
    const std::string name = parameter.names().empty() ? "" : parameter.names(0);
    const auto found = by_name.find(name);
    if (found == by_name.end()) refuse(absl::StrCat("has no parameter ", proto::quote(name)), kOtherModel);
    if (found->second->bytes() != parameter.bytes()) {
      refuse(absl::StrCat("has ", found->second->bytes(), " bytes in ", proto::quote(name), ", and the model has ",
                          parameter.bytes()),
             kOtherModel);
    }
    *plan.add_parameters() = *found->second;
  }
  if (saved.size() != plan.parameters_size()) {
    refuse(absl::StrCat("has ", saved.size(), " parameters, and the model has ", plan.parameters_size()), kOtherModel);
  }
  set_degrees(plan, resolved, ranks);
  plan.set_microbatches(resolved.microbatches());
  plan.set_active_microbatches(std::min(plan.active_microbatches(), resolved.active_microbatches()));
  return plan;
}

}  // namespace pipewright
