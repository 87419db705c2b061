// What goes with DistributedModel's calls that save and load.
#pragma once

#include <functional>
#include <string>
#include <vector>

namespace pipewright {

struct CheckpointOptions {
  std::string user_data{};  // this replica's: step count, data position
  int keep = 2;             // checkpoints that stay in the folder, the new one among them
  // Whether the call returns once each rank has copied its part into host memory, while a thread writes that.
  bool background = false;
};

struct Resumed {
  std::vector<std::string> user_data;  // one for each replica of the job that saved it
};

struct LoadOptions {
  // Whether a missing or an unexpected name is an Error.
  bool strict = true;
  // From a name in the file to the module's. An empty result leaves that tensor out.
  std::function<std::string(const std::string&)> rename{};
};

struct LoadReport {
  std::vector<std::string> missing;     // the module's names that the file lacks
  std::vector<std::string> unexpected;  // the file's names that the module lacks
};

}  // namespace pipewright
