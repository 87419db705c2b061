// These functions present an optimizer's state as plain named tensors that can be sent or stored.
#pragma once

#include <absl/container/flat_hash_map.h>
#include <torch/optim/optimizer.h>

#include <map>
#include <string>

namespace pipewright {

// A tree holds nested values. The JSON has all but the tensors, and refers to those by names that start with '#'.
struct StateTree {
  std::map<std::string, at::Tensor> tensors;
  std::string json;
};

// The tensors under a plain name, such as exp_avg, stand beside the tree. They are the ones that sharding splits.
struct ParameterState : StateTree {
  std::string kind;  // It is "adam", "adamw", "sgd", "rmsprop", "adagrad" or a ForeignOptimizer's kind.
  int64_t step = 0;
};
inline bool is_shardable(std::string_view tensor_name) { return !tensor_name.starts_with('#'); }

// A parameter without state has no entry.
using ParameterStates = absl::flat_hash_map<const c10::TensorImpl*, ParameterState>;

// The global state is what a ForeignOptimizer keeps for no single parameter. It can differ between partitions, since
// each has an optimizer of its own.
struct GlobalState {
  StateTree groups;
  StateTree rest;
};

// Returns the parameters of all the optimizer's groups, in order.
std::vector<at::Tensor> parameters_of(const torch::optim::Optimizer& optimizer);

// Throws an Error for state that cannot leave its rank, such as that of a type that LibTorch does not define.
ParameterStates read_states(const torch::optim::Optimizer& optimizer);
// Replaces the state of all its parameters, and takes the tensors as they are. Throws an Error for an unknown kind.
void write_states(torch::optim::Optimizer& optimizer, const ParameterStates& states);

// Unlike read_states and write_states, these two are cheap enough for every step.
bool has_state(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter);
void erase_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter);

// Returns whether it is one of LibTorch's own that treat each element on its own.
bool is_stock(const torch::optim::Optimizer& optimizer);

// Moves the stock state of each parameter that has a gradient to its device and dtype. It may have been made, read or
// received on the CPU, or made before the parameter became an fp32 master.
void move_state_to_parameters(torch::optim::Optimizer& optimizer);

// Returns how many tensors of a parameter's size an optimizer with these options will keep. For unknown options it
// assumes two.
int state_tensors(const torch::optim::OptimizerOptions& options);

}  // namespace pipewright
