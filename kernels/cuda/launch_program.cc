// This file compiles row programs when they are first used, and starts them on a GPU.
#include <absl/container/node_hash_map.h>
#include <absl/strings/str_cat.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <cuda.h>

#include <mutex>

#include "kernels/cuda/nvrtc.h"
#include "kernels/gpu/cuda_source.h"
#include "kernels/gpu/kernel_cache.h"
#include "kernels/gpu/launcher.h"

namespace pipewright::kernels::gpu {
namespace {

// The driver is reached through the runtime, so that the library also loads on a machine without one.
template <class Function>
Function* from_driver(const char* name) {
  void* function = nullptr;
  C10_CUDA_CHECK(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault));
  TORCH_CHECK(function != nullptr, "the CUDA driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

void check(CUresult result) {
  if (result == CUDA_SUCCESS) return;
  const char* text = "an unknown error";
  from_driver<decltype(cuGetErrorString)>("cuGetErrorString")(result, &text);
  throw std::runtime_error(absl::StrCat("the CUDA driver reports ", text != nullptr ? text : "an unknown error"));
}

struct Loaded {
  CUfunction function = nullptr;
  std::optional<std::string> failure;
};

Loaded load(const std::string& text, int device) try {
  int major = 0;
  int minor = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  const int capability = 10 * major + minor;
  const std::string binary =
      cached(kernel_cache_folder(), absl::StrCat(nvrtc_version(), " sm_", capability, "\n", text),
             [&] { return compile_with_nvrtc(text, capability); });
  // This gives the thread the device's context, which the driver's calls need.
  C10_CUDA_CHECK(cudaSetDevice(device));
  CUmodule module = nullptr;
  Loaded loaded;
  check(from_driver<decltype(cuModuleLoadData)>("cuModuleLoadData")(&module, binary.data()));
  check(from_driver<decltype(cuModuleGetFunction)>("cuModuleGetFunction")(&loaded.function, module, kKernelName));
  return loaded;
} catch (const std::exception& error) {
  return {nullptr, error.what()};
}

struct Prepared {
  CudaSource source;
  Loaded kernel;
};

// Programs that differ only in their widths and constants share a kernel.
std::shared_ptr<const Prepared> prepare(const rows::Program& program, int device) {
  constexpr size_t kMostPrograms = 4096;
  static std::mutex mutex;
  static auto& programs = *new absl::node_hash_map<std::pair<rows::Program, int>, std::shared_ptr<const Prepared>>;
  static auto& kernels = *new absl::node_hash_map<std::pair<std::string, int>, Loaded>;
  const std::scoped_lock lock(mutex);
  if (programs.size() == kMostPrograms) programs.clear();
  std::shared_ptr<const Prepared>& prepared = programs[{program, device}];
  if (prepared != nullptr) return prepared;
  CudaSource source(program);
  const auto [kernel, is_new] = kernels.try_emplace({source.text(), device});
  if (is_new) kernel->second = load(source.text(), device);
  return prepared = std::make_shared<const Prepared>(std::move(source), kernel->second);
}

}  // namespace

std::optional<std::string> launch_program_on_cuda(const rows::Launch& launch, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  const std::shared_ptr<const Prepared> prepared = prepare(launch.program, device.index());
  if (prepared->kernel.failure) return prepared->kernel.failure;
  static auto* const start = from_driver<decltype(cuLaunchKernel)>("cuLaunchKernel");
  CudaSource::Grid grid = prepared->source.grid_for(launch);
  void* arguments[] = {grid.argument.data()};
  check(start(prepared->kernel.function, grid.blocks, 1, 1, grid.threads, 1, 1, 0, c10::cuda::getCurrentCUDAStream(),
              arguments, nullptr));
  return std::nullopt;
}

}  // namespace pipewright::kernels::gpu
