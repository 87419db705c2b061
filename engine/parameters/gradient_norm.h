// The norm of the whole model's gradients, for clipping. Only the ranks that hold one copy of the model together
// need to communicate.
//
// Reading a number from a GPU stops the host. So once a program has clipped, each step takes this rank's share of the
// norm ahead, and reads it together with its loss. That share counts for as long as nothing writes to a gradient.
#pragma once

#include <optional>
#include <vector>

#include "engine/parameters/parameter_store.h"
#include "tensors/write_watch.h"

namespace pipewright {

class GradientNorm {
 public:
  explicit GradientNorm(const ParameterStore& store) : store_(store) {}

  // Returns whether the program has clipped since it last asked.
  bool take_interest() { return std::exchange(has_clipped_, false); }

  // Notes this rank's share, as GradientBuckets::close gives it, for the gradients as they are now.
  void remember(double squares);
  void forget();

  // Does what torch::nn::utils::clip_grad_norm_ does, over the whole model. The call is collective.
  double clip(double max_norm);

 private:
  struct Seen {
    at::Tensor gradient;
    WriteWatch watch;
  };

  double own_squares() const;

  const ParameterStore& store_;
  bool has_clipped_ = false;
  std::optional<double> squares_;
  std::vector<Seen> seen_;  // The vector is indexed by parameter.
};

}  // namespace pipewright
