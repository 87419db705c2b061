#include "engine/parameters/optimizer_state.h"

#include <absl/strings/str_cat.h>
#include <c10/util/Type.h>
#include <torch/optim.h>

#include <typeinfo>

#include "engine/parameters/foreign_optimizer.h"
#include "pipewright/error.h"

namespace pipewright {
namespace {

namespace optim = torch::optim;

// Calls `visit` with the name and the place of each tensor that a state may have.
template <class State, class Visit>
void for_tensors(State& state, Visit visit) {
  if constexpr (requires { state.exp_avg(); }) {
    visit("exp_avg", state.exp_avg());
    visit("exp_avg_sq", state.exp_avg_sq());
    visit("max_exp_avg_sq", state.max_exp_avg_sq());
  }
  if constexpr (requires { state.square_avg(); }) {
    visit("square_avg", state.square_avg());
    visit("grad_avg", state.grad_avg());
  }
  if constexpr (requires { state.momentum_buffer(); }) visit("momentum_buffer", state.momentum_buffer());
  if constexpr (requires { state.sum(); }) visit("sum", state.sum());
}

// Calls `visit` with the name and a fresh state of each kind.
template <class Visit>
void for_kinds(Visit visit) {
  visit("adam", optim::AdamParamState());
  visit("adamw", optim::AdamWParamState());
  visit("sgd", optim::SGDParamState());
  visit("rmsprop", optim::RMSpropParamState());
  visit("adagrad", optim::AdagradParamState());
}

ParameterState read_state(const optim::OptimizerParamState& any) {
  ParameterState result;
  for_kinds([&]<class State>(const char* kind, const State&) {
    if (typeid(any) != typeid(State)) return;
    const auto& state = static_cast<const State&>(any);
    result.kind = kind;
    if constexpr (requires { state.step(); }) result.step = state.step();
    for_tensors(state, [&](const char* name, const at::Tensor& tensor) {
      if (tensor.defined()) result.tensors[name] = tensor;
    });
  });
  if (!result.kind.empty()) return result;
  throw Error(
      absl::StrCat("an optimizer keeps its state as ", c10::demangle(typeid(any).name()),
                   ", which cannot leave its rank. Keep it in one of LibTorch's types, such as AdamParamState."));
}

std::unique_ptr<optim::OptimizerParamState> make_state(const ParameterState& given) {
  std::unique_ptr<optim::OptimizerParamState> result;
  for_kinds([&]<class State>(const char* kind, State state) {
    if (given.kind != kind) return;
    if constexpr (requires { state.step(); }) state.step(given.step);
    for_tensors(state, [&](const char* name, at::Tensor& tensor) {
      if (given.tensors.contains(name)) tensor = given.tensors.at(name);
    });
    result = std::make_unique<State>(std::move(state));
  });
  if (result == nullptr) throw Error(absl::StrCat("there is no optimizer state of the kind '", given.kind, "'."));
  return result;
}

}  // namespace

ParameterStates read_states(const optim::Optimizer& optimizer) {
  if (const auto* foreign = ForeignOptimizer::of(optimizer)) return foreign->read_states();
  ParameterStates states;
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
    if (found != optimizer.state().end()) states[parameter.unsafeGetTensorImpl()] = read_state(*found->second);
  }
  return states;
}

void write_states(optim::Optimizer& optimizer, const ParameterStates& states) {
  if (const auto* foreign = ForeignOptimizer::of(optimizer)) return foreign->write_states(states);
  for (const at::Tensor& parameter : parameters_of(optimizer)) {
    c10::TensorImpl* key = parameter.unsafeGetTensorImpl();
    optimizer.state().erase(key);
    if (const auto found = states.find(key); found != states.end()) optimizer.state()[key] = make_state(found->second);
  }
}

std::vector<at::Tensor> parameters_of(const optim::Optimizer& optimizer) {
  std::vector<at::Tensor> parameters;
  for (const auto& group : optimizer.param_groups())
    parameters.insert(parameters.end(), group.params().begin(), group.params().end());
  return parameters;
}

bool has_state(const optim::Optimizer& optimizer, const at::Tensor& parameter) {
  const auto* foreign = ForeignOptimizer::of(optimizer);
  return foreign != nullptr ? foreign->has_state(parameter)
                            : optimizer.state().count(parameter.unsafeGetTensorImpl()) > 0;
}

void erase_state(optim::Optimizer& optimizer, const at::Tensor& parameter) {
  if (const auto* foreign = ForeignOptimizer::of(optimizer)) return foreign->erase_state(parameter);
  optimizer.state().erase(parameter.unsafeGetTensorImpl());
}

bool is_stock(const optim::Optimizer& optimizer) {
  const std::array stock{&typeid(optim::Adam), &typeid(optim::AdamW), &typeid(optim::SGD), &typeid(optim::RMSprop),
                         &typeid(optim::Adagrad)};
  return std::ranges::any_of(stock, [&](const std::type_info* type) { return typeid(optimizer) == *type; });
}

void move_state_to_parameters(optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (found == optimizer.state().end()) continue;
      for_kinds([&]<class State>(const char*, const State&) {
        auto* state = dynamic_cast<State*>(found->second.get());
        if (state == nullptr) return;
        for_tensors(*state, [&](const char*, at::Tensor& tensor) {
          if (!tensor.defined()) return;
          const at::ScalarType dtype = is_stock(optimizer) ? parameter.scalar_type() : tensor.scalar_type();
          if (tensor.device() != parameter.device() || tensor.dtype() != dtype)
            tensor = tensor.to(parameter.device(), dtype);
        });
      });
    }
  }
}

int state_tensors(const optim::OptimizerOptions& options) {
  if (const auto* foreign = dynamic_cast<const ForeignOptions*>(&options)) return foreign->state_tensors;
  if (const auto* adam = dynamic_cast<const optim::AdamOptions*>(&options)) return 2 + adam->amsgrad();
  if (const auto* adamw = dynamic_cast<const optim::AdamWOptions*>(&options)) return 2 + adamw->amsgrad();
  if (const auto* sgd = dynamic_cast<const optim::SGDOptions*>(&options)) return sgd->momentum() != 0;
  if (const auto* rms = dynamic_cast<const optim::RMSpropOptions*>(&options)) {
    return 1 + (rms->momentum() > 0) + rms->centered();
  }
  return dynamic_cast<const optim::AdagradOptions*>(&options) != nullptr ? 1 : 2;
}

}  // namespace pipewright
