// A foreign optimizer keeps its state and options outside of LibTorch's types, as Python's optimizers do. Its groups
// list its parameters and their learning rates; its own state() stays empty.
#pragma once

#include "engine/parameters/optimizer_state.h"

namespace pipewright {

class ForeignOptimizer : public torch::optim::Optimizer {
 public:
  using Optimizer::Optimizer;

  // Returns null if the optimizer is not a foreign one.
  static const ForeignOptimizer* of(const torch::optim::Optimizer& optimizer) {
    return dynamic_cast<const ForeignOptimizer*>(&optimizer);
  }

  // Returns a name such as "torch.optim.adamw.AdamW".
  virtual std::string kind() const = 0;
  // Returns whether the optimizer treats each element on its own, so that its state can be sharded.
  virtual bool is_elementwise() const = 0;
  // Returns whether the update of one parameter may depend on others. The answer may take a while.
  virtual bool reaches_across_parameters() const = 0;
  virtual bool needs_sparse_gradients() const = 0;
  // Returns whether it works on the weights alone, as a moving average does. An overflow then does not concern it.
  virtual bool ignores_gradients() const = 0;

  virtual bool has_state(const at::Tensor& parameter) const = 0;
  virtual void erase_state(const at::Tensor& parameter) const = 0;
  virtual ParameterStates read_states() const = 0;
  virtual void write_states(const ParameterStates& states) const = 0;

  // Checkpoints go through the optimizer's own state_dict() and load_state_dict(), which may add or change things.
  virtual std::pair<ParameterStates, GlobalState> save_state() const = 0;
  // Tensors in `states` may be deferred. In format 1, `global.rest` has no JSON.
  virtual void load_state(const ParameterStates& states, const GlobalState& global) const = 0;
};

struct ForeignOptions final : torch::optim::OptimizerOptions {
  ForeignOptions(double rate, int state_tensors) : rate(rate), state_tensors(state_tensors) {}
  std::unique_ptr<OptimizerOptions> clone() const override { return std::make_unique<ForeignOptions>(*this); }
  double get_lr() const override { return rate; }

  double rate;
  int state_tensors;
};

}  // namespace pipewright
