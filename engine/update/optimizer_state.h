// What an optimizer keeps for one parameter, as plain named tensors that can be sent or stored.
#pragma once

#include <torch/optim/optimizer.h>

#include <map>
#include <optional>
#include <string>

namespace pipewright {

struct ParameterState {
  std::string kind;  // "adam", "adamw", "sgd", "rmsprop" or "adagrad"; or that of a ForeignOptimizer
  int64_t step = 0;
  std::map<std::string, at::Tensor> tensors;  // each of the parameter's shape, or of its share's
  std::string other_json;                     // whatever else a ForeignOptimizer keeps
};

// Nothing if the optimizer has no state for it. Throws an Error if that is of a type that LibTorch does not define.
std::optional<ParameterState> read_state(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter);
// Takes the tensors as they are. Throws an Error for an unknown kind.
void write_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter, const ParameterState& given);

bool has_state(const torch::optim::Optimizer& optimizer, const at::Tensor& parameter);
void erase_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter);

// Moves the stock state of each parameter that has a gradient to its device. It may have been made, read or received
// on the CPU.
void move_state_to_parameters(torch::optim::Optimizer& optimizer);

// How many tensors of a parameter's size an optimizer with these options will keep. Two, if they are not LibTorch's.
int state_tensors(const torch::optim::OptimizerOptions& options);

}  // namespace pipewright
