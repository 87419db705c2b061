#pragma once

#include <optional>
#include <vector>

#include "ir/graph.h"
#include "tensors/backward_node.h"

namespace pipewright {

// The marker is the grad_fn of every placeholder in a recording that requires a gradient. It makes requires_grad() and
// is_leaf() tell the truth, and catches what the dispatcher does not see: hooks attach to it, autograd calls run into
// it, and a torch::autograd::Function's edges lead to it.
class AutogradMarker {
 public:
  AutogradMarker();

  void mark(const at::Tensor& tensor, int handle);
  // Returns the handle of the tensor that `edge` was taken from, if it was marked.
  std::optional<int> handle_at(const torch::autograd::Edge& edge) const;
  // Returns the grad_fn of `tensor`, if that is a torch::autograd::Function's.
  torch::autograd::Node* foreign_history(const at::Tensor& tensor) const;
  // Returns how many marked tensors have hooks, and how many retain their gradients, and adds the marker's own hooks.
  size_t hooks() const;

 private:
  AutogradNodePtr node_;
  std::vector<int> handles_;
};

// Returns whether this tensor itself was given a hook, or asked to retain its gradient.
bool has_hooks(const at::Tensor& tensor);
// Returns one hook for all that C++'s register_hook has put on the tensor, or null if it was never called.
GradientHook registered_hooks(const at::Tensor& tensor);

}  // namespace pipewright
