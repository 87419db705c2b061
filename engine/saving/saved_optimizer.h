// A SavedOptimizer restores what a checkpoint holds for one optimizer, under any layout.
#pragma once

#include <map>
#include <optional>

#include "checkpoint/format.h"
#include "engine/parameters/optimizer_state.h"
#include "engine/parameters/parameter_store.h"

namespace pipewright {

class SavedOptimizer {
 public:
  // Changes nothing, and throws an Error if the checkpoint's optimizer `number` does not fit this one. With
  // `same_placement`, every partition is to hold the parameters that it held when it saved.
  SavedOptimizer(ParameterStore& store, const OpenCheckpoint& checkpoint, torch::optim::Optimizer& optimizer,
                 int number, bool same_placement);

  // Until there is a final plan, it is not known which rank needs which tensors, so they stay deferred.
  void restore() const;

 private:
  const FileTensor& stored(const std::string& key) const;
  void find_states();
  at::Tensor state_tensor(const std::string& name, const std::string& parameter_name,
                          const TensorType& parameter) const;
  GlobalState read_global_state(int partition) const;
  GlobalState choose_global_state(bool same_placement) const;

  ParameterStore& store_;
  const OpenCheckpoint& checkpoint_;
  torch::optim::Optimizer& optimizer_;
  int number_;
  const proto::Checkpoint::Optimizer& saved_;
  std::map<int, ParameterState> states_;  // The key is the parameter.
  std::optional<GlobalState> global_;
};

}  // namespace pipewright
