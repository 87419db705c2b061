// A FunctionRecorder records the backward of a torch::autograd::Function.
//
// The dispatcher sees a Function's forward as ordinary operators without gradients, and nothing of the Function itself.
// What gives it away is that their results come back with a grad_fn that is not ours. Calling that grad_fn on
// placeholders records the backward.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <utility>
#include <vector>

#include "tracer/bindings.h"
#include "tracer/interception.h"

namespace pipewright {

class FunctionRecorder {
 public:
  FunctionRecorder(Recording& recording, StepContext& step, Bindings& bindings, Interceptor& interceptor)
      : recording_(recording), step_(step), bindings_(bindings), interceptor_(interceptor) {}

  // A Function is dealt with as soon as its return can be detected, before anything writes to its inputs.
  void before_operator();
  void before_use(const at::Tensor& tensor);
  void after_operator(const torch::jit::Stack& results);

 private:
  void settle(const AutogradNodePtr& function);
  ValueId input_at(const torch::autograd::Edge& edge, const std::string& name);

  Recording& recording_;
  StepContext& step_;
  Bindings& bindings_;
  Interceptor& interceptor_;

  // These tensors were made without gradients since the last operator with them. A Function's results are among them.
  std::vector<at::Tensor> candidates_;
  absl::flat_hash_map<std::pair<const torch::autograd::Node*, uint32_t>, ValueId> results_;
  std::vector<AutogradNodePtr> settled_;  // Keeping these alive keeps the addresses in the keys above distinct.
};

}  // namespace pipewright
