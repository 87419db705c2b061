#pragma once

#include <string>

namespace pipewright {

// A Verification compares a step with the same batch as one microbatch, without rewrites. It is the same on every rank.
struct Verification {
  double loss = 0;
  double reference_loss = 0;
  // This parameter's gradient differs most. The name is empty if no parameter has a gradient.
  std::string worst_parameter;
  // This is the norm of that difference, over the norm of the reference's gradient.
  double error = 0;
  // If this is set, the step draws random numbers, as dropout does, so the two runs are bound to differ.
  bool has_draws = false;

  std::string to_string() const;
};

}  // namespace pipewright
