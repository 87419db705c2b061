// A few elements of this rank's gradients, kept to notice that the program has scaled them all down since. That is what
// LibTorch's own clip_grad_norm_ does, by a norm that lacks the other partitions' gradients.
#pragma once

#include <vector>

#include "tensors/model_tensors.h"

namespace pipewright {

class GradientSample {
 public:
  explicit GradientSample(const ModelTensors& model);

  // Whether all have been multiplied by one factor between 0 and 1. A tensor, so that the host need not wait for it.
  at::Tensor has_shrunk() const;

 private:
  at::Tensor magnitudes() const;

  std::vector<at::Tensor> views_;
  at::Tensor before_;
};

}  // namespace pipewright
