// What runs in place of recorded operators, with a backward of its own.
//
// That backward may return a gradient as work that is still to be done. For a parameter, the work can wait for a gap
// in the schedule, and then adds straight into the bucket, so the gradient never exists as a tensor of its own.
#pragma once

#include <bitset>
#include <functional>
#include <variant>

#include "tracer/costs.h"
#include "tracer/graph.h"
#include "tracer/random.h"

namespace pipewright {

// Adds one microbatch's gradient to `sum`. If that is `empty`, its contents are to be ignored.
using AddGradient = std::function<void(const at::Tensor& sum, bool empty)>;
// The tensor may be undefined.
using Gradient = std::variant<at::Tensor, AddGradient>;
using InputSet = std::bitset<8>;

struct Kernel {
  struct Call {
    Tensors inputs;   // without history, and in any strides
    InputSet wanted;  // those that need a gradient
    RandomKey random;

    at::Tensor optional_input(size_t index) const { return index < inputs.size() ? inputs[index] : at::Tensor(); }
  };
  using Gradients = absl::InlinedVector<Gradient, 4>;
  struct Result {
    Tensors outputs;
    // From the gradient of the first output, the only one to have any, to those of the first inputs. It runs at most
    // once, and what it gives for an input that is not wanted is ignored.
    std::function<Gradients(const at::Tensor& dy)> backward;
  };

  std::function<Result(const Call&)> run;
  Times seconds;  // computed; see computed_times
};

// Like `replay`. The gradients of the `direct` inputs, which come without history, go to `hand_over`, each at most
// once. The others go to autograd.
Tensors run_kernel(const Kernel& kernel, const Graph& graph, const Node& node, Tensors inputs, RandomKey random,
                   InputSet direct, std::function<void(int input, Gradient)> hand_over);

// Does what an AddGradient does, for either kind.
void add_gradient_to(const at::Tensor& sum, bool empty, const Gradient& gradient);

}  // namespace pipewright
