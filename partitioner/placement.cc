#include "partitioner/placement.h"

#include <absl/log/absl_check.h>

#include <algorithm>
#include <numeric>
#include <set>

namespace pipewright {

Keeps keeps_of(const proto::Plan::Stage& stage) {
  using Stage = proto::Plan::Stage;
  if (!stage.recompute()) return Keeps::kAll;
  if (stage.keeps() == Stage::PRODUCTS) return Keeps::kProducts;
  return stage.keeps() == Stage::REGION_INPUTS ? Keeps::kRegionInputs : Keeps::kInputs;
}

void set_keeps(proto::Plan::Stage& stage, Keeps keeps) {
  stage.set_recompute(keeps != Keeps::kAll);
  if (keeps == Keeps::kProducts) stage.set_keeps(proto::Plan::Stage::PRODUCTS);
  if (keeps == Keeps::kRegionInputs) stage.set_keeps(proto::Plan::Stage::REGION_INPUTS);
}

Placement::Placement(const proto::Plan& plan) {
  for (const proto::Plan::Stage& stage : plan.stages()) {
    partitions_.push_back(stage.partition());
    keeps_.push_back(keeps_of(stage));
  }
  parameters_.reserve(plan.parameters_size());
  for (const proto::Plan::Parameter& parameter : plan.parameters()) {
    ABSL_CHECK(!parameter.stages().empty()) << "parameter " << parameters_.size() << " has no stage";
    std::set<int> holders;
    for (const int stage : parameter.stages()) holders.insert(partitions_.at(stage));
    parameters_.push_back(
        {.stages{parameter.stages().begin(), parameter.stages().end()}, .holders{holders.begin(), holders.end()}});
  }
}

Placement Placement::unplanned(int partitions, int parameters) {
  Parameter everywhere{.stages = {0}, .holders = std::vector<int>(partitions)};
  std::iota(everywhere.holders.begin(), everywhere.holders.end(), 0);
  Placement placement;
  placement.partitions_ = {0};
  placement.keeps_ = {Keeps::kAll};
  placement.parameters_.assign(parameters, everywhere);
  return placement;
}

int Placement::stages() const { return static_cast<int>(partitions_.size()); }

int Placement::partition_of(int stage) const { return partitions_[stage]; }

const std::vector<int>& Placement::holders(int parameter) const { return parameters_[parameter].holders; }

bool Placement::holds(int partition, int parameter) const {
  return std::ranges::binary_search(holders(parameter), partition);
}

int Placement::assign(std::span<const int> input_stages, std::span<const ParameterUse> uses) const {
  int stage = 0;
  for (const int input : input_stages) stage = std::max(stage, input);
  for (const ParameterUse use : uses) stage = std::max(stage, stage_of(use));
  return stage;
}

int Placement::source_of(ParameterUse use, int stage) const {
  return holds(partition_of(stage), use.parameter) ? stage : stage_of(use);
}

int Placement::stage_of(ParameterUse use) const {
  const std::vector<int>& stages = parameters_[use.parameter].stages;
  return stages[std::min<size_t>(use.ordinal, stages.size() - 1)];
}

}  // namespace pipewright
