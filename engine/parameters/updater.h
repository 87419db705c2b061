// The updater takes the parameters from their finished gradients to their next values, and keeps track of the optimizer
// state that this leaves on the rank.
#pragma once

#include <map>
#include <optional>

#include "engine/parameters/gradient_sample.h"
#include "engine/parameters/parameter_store.h"

namespace pipewright {

class Updater {
 public:
  explicit Updater(const ParameterStore& store) : store_(store) {}

  // Call these two only after all ranks have agreed on the call and its arguments. `update` steps the optimizer unless
  // `skip` is set, and then drops the gradients.
  double clip(double max_norm);
  void update(torch::optim::Optimizer& optimizer, bool skip);

  // Between these two calls, the updater notices if the program scales the gradients down; see GradientSample.
  void watch_gradients() { sample_.emplace(*store_.tensors()); }
  void stop_watching() { sample_.reset(); }
  // Returns, once, whether an update has noticed that. It waits for the device.
  bool take_clipped_by_user();

  // Drops the optimizer's state for parameters that live elsewhere, and counts the rest.
  void note_state(torch::optim::Optimizer& optimizer);
  // Throws an Error if an optimizer that is not among these has state, which a new plan would leave behind.
  void check_state_follows(const Optimizers& optimizers) const;
  bool has_state() const { return !state_bytes_.empty(); }
  int64_t state_bytes() const;

 private:
  const ParameterStore& store_;
  // For each parameter, this has the bytes of state that the optimizer which last stepped it has on this rank.
  std::map<int, int64_t> state_bytes_;
  std::optional<GradientSample> sample_;
  at::Tensor clipped_by_user_;
};

}  // namespace pipewright
