#pragma once

#include <torch/nn/module.h>

#include <utility>
#include <vector>

namespace pipewright {

// While this lives, a module that was built on the meta device can be recorded. Its parameters are deferred ones that
// have no values to give, and its buffers are full of ones, so that a mask hides nothing.
class StandIns {
 public:
  explicit StandIns(const torch::nn::Module& module);
  StandIns(const StandIns&) = delete;
  StandIns& operator=(const StandIns&) = delete;
  ~StandIns();

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> replaced_;  // Each tensor is listed with what it was.
};

}  // namespace pipewright
