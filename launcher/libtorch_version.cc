#include "launcher/libtorch_version.h"

#include <caffe2/core/common.h>
#include <dlfcn.h>
#include <torch/version.h>

#include <cstdio>
#include <cstdlib>

namespace pipewright {
namespace {

// The priority runs this check before the library's static initialisers, which register with the dispatcher.
[[gnu::constructor(101)]] void check_libtorch_version() {
  const std::string loaded = loaded_libtorch_version();
  if (loaded.empty() || loaded.substr(0, loaded.find_first_not_of("0123456789.")) == TORCH_VERSION) return;
  Dl_info library{.dli_fname = "an unknown place"};
  dladdr(&caffe2::GetBuildOptions(), &library);
  std::fprintf(stderr,
               "pipewright: it was built against LibTorch %s, but LibTorch %s is loaded, from %s. Check "
               "LD_LIBRARY_PATH, or build Pipewright against that one.\n",
               TORCH_VERSION, loaded.c_str(), library.dli_fname);
  std::_Exit(1);
}

}  // namespace

std::string loaded_libtorch_version() {
  const auto found = caffe2::GetBuildOptions().find("TORCH_VERSION");
  return found == caffe2::GetBuildOptions().end() ? "" : found->second;
}

}  // namespace pipewright
