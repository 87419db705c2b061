// An optimizer that keeps its state and options outside of LibTorch's types, as Python's do. Its groups list its
// parameters and their learning rates; its own state() stays empty.
#pragma once

#include "engine/update/optimizer_state.h"

namespace pipewright {

class ForeignOptimizer : public torch::optim::Optimizer {
 public:
  using Optimizer::Optimizer;

  // Null for any other optimizer.
  static const ForeignOptimizer* of(const torch::optim::Optimizer& optimizer) {
    return dynamic_cast<const ForeignOptimizer*>(&optimizer);
  }

  // "torch.optim.adamw.AdamW"
  virtual std::string kind() const = 0;
  // Whether it treats each element on its own, so that it can be sharded.
  virtual bool is_elementwise() const = 0;

  virtual bool has_state(const at::Tensor& parameter) const = 0;
  // The parameter has state.
  virtual ParameterState read_state(const at::Tensor& parameter) const = 0;
  // Null erases it.
  virtual void write_state(const at::Tensor& parameter, const ParameterState* state) const = 0;

  // Those of all groups, as JSON.
  virtual std::string read_options() const = 0;
  virtual void write_options(const std::string& json) const = 0;
};

struct ForeignOptions final : torch::optim::OptimizerOptions {
  ForeignOptions(double rate, int state_tensors) : rate(rate), state_tensors(state_tensors) {}
  std::unique_ptr<OptimizerOptions> clone() const override { return std::make_unique<ForeignOptions>(*this); }
  double get_lr() const override { return rate; }

  double rate;
  int state_tensors;
};

}  // namespace pipewright
