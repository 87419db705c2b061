// What a plan means for one operator or parameter. The planner and the engine both ask here, so what was planned is
// what runs.
#pragma once

#include <span>
#include <vector>

#include "proto/plan.pb.h"

namespace pipewright {

// The `ordinal`-th time that a step function uses a parameter.
struct ParameterUse {
  int parameter;
  int ordinal;
};

class Placement {
 public:
  explicit Placement(const proto::Plan& plan);
  // Before there is a plan: every partition holds every parameter, and all runs in one stage, on partition 0.
  static Placement unplanned(int partitions, int parameters);

  int stages() const;
  int partition_of(int stage) const;
  bool recomputes(int stage) const { return recomputes_[stage]; }
  // The partitions that hold a copy, in rising order.
  const std::vector<int>& holders(int parameter) const;
  bool holds(int partition, int parameter) const;

  // An operator runs at the earliest stage that is no earlier than its inputs' and its parameters'.
  int assign(std::span<const int> input_stages, std::span<const ParameterUse> uses) const;
  // Where an operator that runs at `stage` gets a parameter from: that stage if its partition holds a copy, or else
  // the earlier one that the plan names, from which the parameter travels like an activation.
  int source_of(ParameterUse use, int stage) const;

 private:
  struct Parameter {
    std::vector<int> stages;  // by ordinal
    std::vector<int> holders;
  };

  Placement() = default;
  int stage_of(ParameterUse use) const;

  // By stage.
  std::vector<int> partitions_;
  std::vector<bool> recomputes_;
  std::vector<Parameter> parameters_;
};

}  // namespace pipewright
