// LibTorch has no stable ABI. If the one that is loaded is not the one that Pipewright was built against, the process
// says so and exits, before any of Pipewright's other code can crash in it.
#pragma once

#include <string>

namespace pipewright {

std::string loaded_libtorch_version();

}  // namespace pipewright
