// These types are the options and results of DistributedModel's calls that save and load.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

namespace pipewright {

struct CheckpointOptions {
  std::string user_data{};  // Each replica saves its own data here, such as a step count or a data position.
  int keep = 2;             // This many checkpoints stay in the folder, the new one among them.
  // If this is set, the call returns once each rank has copied its part into host memory, and a thread writes the copy.
  bool background = false;
  // Unless this is set, frozen parameters are left out, and `resume` leaves them as they are.
  bool frozen = true;
};

struct Resumed {
  std::vector<std::string> user_data;  // There is an entry for each replica of the job that saved the checkpoint.
};

struct LoadOptions {
  // If this is set, a missing or an unexpected name is an Error.
  bool strict = true;
  // The function maps a name in the file to the module's name. An empty result leaves that tensor out.
  std::function<std::string(const std::string&)> rename{};
  // These make the module's tensors that the file has in another form. The key is the module's name. Each is called on
  // the ranks that hold its tensor, and for a deferred model not before that is planned. A null function says
  // that the tensor is to stay as it is, and is not missing.
  std::map<std::string, std::function<at::Tensor()>> converted{};
};

struct LoadReport {
  std::vector<std::string> missing;     // The module has these names, but the file lacks them.
  std::vector<std::string> unexpected;  // The file has these names, but the module lacks them.
};

}  // namespace pipewright
