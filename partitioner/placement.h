// A Placement says what a plan means for one operator or parameter. The planner and the engine both ask here, so what
// was planned is what runs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "proto/plan.pb.h"

namespace pipewright {

// A ParameterUse is the `ordinal`-th time that a step function uses a parameter.
struct ParameterUse {
  int parameter;
  int ordinal;
};

// This says what a stage keeps for its backward. It computes the rest again, which costs more with each later value.
enum class Keeps : uint8_t { kAll, kProducts, kRegionInputs, kInputs };

class Placement {
 public:
  explicit Placement(const proto::Plan& plan);
  // Returns the placement that applies before there is a plan. Every partition holds every parameter, and everything
  // runs in one stage, on partition 0.
  static Placement unplanned(int partitions, int parameters);

  int stages() const;
  int partition_of(int stage) const;
  Keeps keeps(int stage) const { return keeps_[stage]; }
  // Returns the partitions that hold a copy, in rising order.
  const std::vector<int>& holders(int parameter) const;
  bool holds(int partition, int parameter) const;

  // An operator runs at the earliest stage that is no earlier than its inputs' and its parameters'.
  int assign(std::span<const int> input_stages, std::span<const ParameterUse> uses) const;
  // Returns the stage from which an operator at `stage` gets a parameter. That is `stage` itself if its partition holds
  // a copy, or else the earlier one that the plan names, from which the parameter travels like an activation.
  int source_of(ParameterUse use, int stage) const;

 private:
  struct Parameter {
    std::vector<int> stages;  // The vector is indexed by the ordinal of the use.
    std::vector<int> holders;
  };

  Placement() = default;
  int stage_of(ParameterUse use) const;

  // These two vectors are indexed by stage.
  std::vector<int> partitions_;
  std::vector<Keeps> keeps_;
  std::vector<Parameter> parameters_;
};

Keeps keeps_of(const proto::Plan::Stage& stage);
void set_keeps(proto::Plan::Stage& stage, Keeps keeps);

}  // namespace pipewright
