// Recipes for optimizers, so that a test can make the same one for each twin.
#pragma once

#include <torch/optim.h>

#include <functional>
#include <memory>
#include <vector>

namespace pipewright::testing {

using MakeOptimizer = std::function<std::unique_ptr<torch::optim::Optimizer>(const std::vector<at::Tensor>&)>;

template <class Optimizer, class Options>
MakeOptimizer optimizer_with(const Options& options) {
  return [=](const std::vector<at::Tensor>& parameters) { return std::make_unique<Optimizer>(parameters, options); };
}

}  // namespace pipewright::testing
