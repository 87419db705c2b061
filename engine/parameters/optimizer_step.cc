#include "engine/parameters/optimizer_step.h"

#include <ATen/ATen.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/lbfgs.h>

#include <algorithm>
#include <bit>
#include <set>
#include <typeinfo>

#include "engine/parameters/foreign_optimizer.h"
#include "pipewright/error.h"
#include "tensors/digest.h"

namespace pipewright {
namespace {

using torch::optim::Optimizer;

// The fused kernels walk all their tensors as flat arrays.
template <class State>
bool can_fuse(const Optimizer& optimizer, const at::Tensor& parameter) {
  if (!parameter.grad().defined()) return true;
  const auto alike = [&](const at::Tensor& other) {
    return other.layout() == at::kStrided && other.strides() == parameter.strides() &&
           other.dtype() == parameter.dtype();
  };
  if (!parameter.is_floating_point() || !parameter.is_non_overlapping_and_dense() || !alike(parameter.grad()))
    return false;
  const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
  return found == optimizer.state().end() || alike(static_cast<const State&>(*found->second).exp_avg());
}

template <class State>
State& state_of(Optimizer& optimizer, const at::Tensor& parameter, bool amsgrad) {
  auto& slot = optimizer.state()[parameter.unsafeGetTensorImpl()];
  if (slot == nullptr) {
    auto state = std::make_unique<State>();
    state->exp_avg(at::zeros_like(parameter)).exp_avg_sq(at::zeros_like(parameter));
    slot = std::move(state);
  }
  auto& state = static_cast<State&>(*slot);
  if (amsgrad && !state.max_exp_avg_sq().defined()) state.max_exp_avg_sq(at::zeros_like(parameter));
  return state;
}

template <class Stock, class Options, class State, class Kernel>
bool step_fused(Optimizer& optimizer, Kernel kernel) {
  // A subclass may have a step() of its own.
  if (typeid(optimizer) != typeid(Stock)) return false;
  for (const auto& group : optimizer.param_groups()) {
    if (!std::ranges::all_of(group.params(), [&](const at::Tensor& p) { return can_fuse<State>(optimizer, p); }))
      return false;
    // On a GPU, one call takes one dtype.
    std::set<at::ScalarType> dtypes;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.is_cpu() && parameter.grad().defined()) dtypes.insert(parameter.scalar_type());
    }
    if (dtypes.size() > 1) return false;
  }

  const at::NoGradGuard no_grad;
  for (auto& group : optimizer.param_groups()) {
    const auto& options = static_cast<const Options&>(group.options());
    std::vector<at::Tensor> parameters, gradients, means, squares, maxima, steps;
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& state = state_of<State>(optimizer, parameter, options.amsgrad());
      state.step(state.step() + 1);
      parameters.push_back(parameter);
      gradients.push_back(parameter.grad());
      means.push_back(state.exp_avg());
      squares.push_back(state.exp_avg_sq());
      if (options.amsgrad()) maxima.push_back(state.max_exp_avg_sq());
      steps.push_back(at::scalar_tensor(state.step(), parameter.options().dtype(at::kFloat)));
    }
    if (parameters.empty()) continue;
    const auto [beta1, beta2] = options.betas();
    kernel(parameters, gradients, means, squares, maxima, steps, options.lr(), beta1, beta2, options.weight_decay(),
           options.eps(), options.amsgrad(), /*maximize=*/false);
  }
  return true;
}

}  // namespace

void step_optimizer(Optimizer& optimizer) {
  namespace optim = torch::optim;
  const auto adam = [](auto&&... arguments) { at::_fused_adam_(arguments...); };
  const auto adamw = [](auto&&... arguments) { at::_fused_adamw_(arguments...); };
  if (step_fused<optim::Adam, optim::AdamOptions, optim::AdamParamState>(optimizer, adam)) return;
  if (step_fused<optim::AdamW, optim::AdamWOptions, optim::AdamWParamState>(optimizer, adamw)) return;
  optimizer.step();
}

uint64_t digest_of(const Optimizer& optimizer) {
  std::set<double> rates;
  for (const auto& group : optimizer.param_groups()) {
    try {
      rates.insert(group.options().get_lr());
    } catch (const c10::Error&) {
      continue;  // A custom optimizer need not have a learning rate.
    }
  }
  Digest digest;
  for (const double rate : rates) digest.add(std::bit_cast<uint64_t>(rate));
  if (const auto* foreign = ForeignOptimizer::of(optimizer)) digest.add(foreign->kind());
  return digest.add(std::string_view(typeid(optimizer).name())).value();
}

std::vector<const torch::optim::OptimizerOptions*> options_by_parameter(const ModelTensors& model,
                                                                        const Optimizer& optimizer) {
  absl::flat_hash_map<const c10::TensorImpl*, const torch::optim::OptimizerOptions*> held;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) held[parameter.unsafeGetTensorImpl()] = &group.options();
  }
  std::vector<const torch::optim::OptimizerOptions*> options;
  for (const ModelTensors::Entry& parameter : model.parameters())
    options.push_back(held[parameter.tensor.unsafeGetTensorImpl()]);
  return options;
}

int group_of(const Optimizer& optimizer, const torch::optim::OptimizerOptions* options) {
  const auto& groups = optimizer.param_groups();
  return static_cast<int>(std::ranges::find(groups, options, [](const auto& group) { return &group.options(); }) -
                          groups.begin());
}

void check_optimizer(const Optimizer& optimizer) {
  const auto* foreign = ForeignOptimizer::of(optimizer);
  if (dynamic_cast<const torch::optim::LBFGS*>(&optimizer) != nullptr ||
      (foreign != nullptr && foreign->kind().ends_with(".LBFGS"))) {
    throw Error(
        "LBFGS needs all parameters in one place and evaluates the loss itself, so update() cannot step it. Use an "
        "optimizer that treats each parameter on its own, such as AdamW or SGD.");
  }
}

}  // namespace pipewright
