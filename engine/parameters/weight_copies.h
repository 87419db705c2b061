// A step uses a weight in 16 bits where the rank holds it in fp32. That copy is made at its first use, and serves every
// microbatch and call until the weight changes.
#pragma once

#include <map>

#include "tensors/model_tensors.h"
#include "tensors/write_watch.h"

namespace pipewright {

class WeightCopies {
 public:
  // Returns the contents of `weight`, which is that parameter, in a dtype and without history.
  at::Tensor get(int parameter, const at::Tensor& weight, at::ScalarType dtype);

  // Call this before each call that uses the copies, outside fake mode.
  void drop_outdated(const ModelTensors& model);
  void drop(int parameter);

  int64_t bytes() const;

 private:
  struct Copy {
    at::Tensor tensor;
    WriteWatch weight;
  };

  std::map<std::pair<int, at::ScalarType>, Copy> copies_;
};

}  // namespace pipewright
