// Runs recorded operators for real. LibTorch's autograd follows them as it would any others.
#pragma once

#include "tracer/graph.h"
#include "tracer/random.h"

namespace pipewright {

// Returns a tensor for each of the node's outputs. Gradients are tracked if grad mode is on both now and in the node.
// An input that nothing else refers to may be overwritten; any other is left as it is. It runs on the device of its
// inputs, whatever device was recorded.
Tensors replay(const Graph& graph, const Node& node, Tensors inputs, RandomKey random);

// Sets grad mode and autocast as they were for a node.
class ModeGuard {
 public:
  ModeGuard(bool grad_mode, std::optional<at::ScalarType> autocast, at::DeviceType device = at::kCPU);
  ModeGuard(const ModeGuard&) = delete;
  ModeGuard& operator=(const ModeGuard&) = delete;
  ~ModeGuard();

  static std::optional<at::ScalarType> current_autocast();

 private:
  at::AutoGradMode grad_mode_;
  at::DeviceType device_;
  bool was_autocast_;
  bool was_caching_;
  at::ScalarType old_dtype_;
};

}  // namespace pipewright
