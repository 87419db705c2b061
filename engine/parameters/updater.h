// The updater takes the parameters from their finished gradients to their next values, and keeps track of the optimizer
// state that this leaves on the rank.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "engine/parameters/gradient_norm.h"
#include "engine/parameters/gradient_sample.h"
#include "engine/parameters/parameter_store.h"
#include "engine/parameters/remote_gradients.h"
#include "engine/parameters/sparse_rows.h"

namespace pipewright {

class Updater {
 public:
  explicit Updater(const ParameterStore& store) : store_(store) {}

  // Call these two only after all ranks have agreed on the call and its arguments. `update` steps the optimizer unless
  // `skip` is set, and then drops the gradients.
  double clip(double max_norm);
  void update(torch::optim::Optimizer& optimizer, bool skip);

  GradientNorm& norm() { return norm_; }

  // Adds rows that the next update of a sparse optimizer must cover.
  void add_sparse_rows(const SparseRows& rows);

  // Between these two calls, the updater notices if the program treats this rank's gradients as all there are: if it
  // reads those of other ranks, or, with `samples`, scales its own down. See RemoteGradients and GradientSample.
  void watch_gradients(bool samples);
  void stop_watching();
  // A Misuse says what a rank has noticed.
  struct Misuse {
    bool read;
    bool clipped;
  };
  // Returns each thing once. It waits for the device.
  Misuse take_misuse();
  // Rank 0 warns of what any rank has noticed.
  void warn_of(Misuse misuse, const std::string& parameter = "") const;

  // Drops the optimizer's state for parameters that live elsewhere, and counts the rest.
  void note_state(torch::optim::Optimizer& optimizer);
  // Throws an Error if an optimizer that is not among these has state, which a new plan would leave behind.
  void check_state_follows(const Optimizers& optimizers) const;
  bool has_state() const { return !state_bytes_.empty(); }
  int64_t state_bytes() const;

 private:
  void cut_whole_state(torch::optim::Optimizer& optimizer) const;
  void step(torch::optim::Optimizer& optimizer);

  const ParameterStore& store_;
  GradientNorm norm_{store_};
  // For each parameter, this has the bytes of state that the optimizer which last stepped it has on this rank.
  std::map<int, int64_t> state_bytes_;
  std::optional<GradientSample> sample_;
  at::Tensor clipped_by_user_;
  RemoteGradients remote_gradients_;
  bool has_read_ = false;
  bool has_told_of_read_ = false;
  SparseRows sparse_rows_;
  // These optimizers have been checked for whether they reach across parameters. Each is known by its kind and its
  // first parameter.
  std::set<std::pair<std::string, const c10::TensorImpl*>> checked_;
};

}  // namespace pipewright
