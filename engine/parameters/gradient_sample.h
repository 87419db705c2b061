// A sample keeps a few elements of this rank's gradients, to notice if the program later scales them all down.
// LibTorch's own clip_grad_norm_ does that, by a norm that lacks the other partitions' gradients.
#pragma once

#include <vector>

#include "tensors/model_tensors.h"

namespace pipewright {

class GradientSample {
 public:
  explicit GradientSample(const ModelTensors& model);

  // Returns whether all the elements have been multiplied by one factor between 0 and 1. The answer is a tensor, so
  // that the host need not wait for it.
  at::Tensor has_shrunk() const;

 private:
  at::Tensor magnitudes() const;

  std::vector<at::Tensor> views_;
  at::Tensor before_;
};

}  // namespace pipewright
