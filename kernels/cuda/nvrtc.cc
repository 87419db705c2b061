#include "kernels/cuda/nvrtc.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <nvrtc.h>

#include <stdexcept>

namespace pipewright::kernels::gpu {
namespace {

void check(nvrtcResult result, std::string_view log = "") {
  if (result != NVRTC_SUCCESS) throw std::runtime_error(absl::StrCat(nvrtcGetErrorString(result), " ", log));
}

template <class GetSize, class Get>
std::string fetch(nvrtcProgram program, GetSize get_size, Get get) {
  size_t size = 0;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  check(get(program, bytes.data()));
  return bytes;
}

}  // namespace

std::string compile_with_nvrtc(const std::string& source, int capability) {
  nvrtcProgram program = nullptr;
  check(nvrtcCreateProgram(&program, source.c_str(), "row_program.cu", 0, nullptr, nullptr));
  const absl::Cleanup destroy = [&] { nvrtcDestroyProgram(&program); };
  const std::string architecture = absl::StrCat("--gpu-architecture=sm_", capability);
  const char* options[] = {architecture.c_str(), "--std=c++17"};
  const nvrtcResult result = nvrtcCompileProgram(program, std::size(options), options);
  check(result, fetch(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  return fetch(program, nvrtcGetCUBINSize, nvrtcGetCUBIN);
}

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  check(nvrtcVersion(&major, &minor));
  return absl::StrCat("NVRTC ", major, ".", minor);
}

}  // namespace pipewright::kernels::gpu
