// This file runs the row kernels on a GPU, with a block of threads for each row.
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "kernels/gpu/launcher.h"

namespace pipewright::kernels::gpu {
namespace {

constexpr int kWarp = 32;
constexpr int kMostThreads = 512;
constexpr int64_t kMostBlocks = 1 << 20;

// A block is made of whole warps.
struct Block {
  __device__ int64_t first() const { return threadIdx.x; }
  __device__ int64_t step() const { return blockDim.x; }
  __device__ float sum(float value) const {
    return reduce(value, [](float a, float b) { return a + b; });
  }
  __device__ float max(float value) const {
    return reduce(value, [](float a, float b) { return fmaxf(a, b); });
  }

  // Combines the values in a fixed order, so that results repeat bit for bit.
  template <class Combine>
  __device__ float reduce(float value, Combine combine) const {
    __shared__ float of_warp[kMostThreads / kWarp];
    for (int distance = kWarp / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0U, value, distance));
    if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, of_warp[warp]);
    __syncthreads();  // All threads must read `of_warp` before the next reduction writes to it.
    return value;
  }
};

template <class Work>
__global__ void __launch_bounds__(kMostThreads) run_rows(Work work) {
  // The bound is written without rows.size(), which would cost every thread a 64-bit division.
  for (int64_t row = blockIdx.x; row * work.rows.width < work.rows.count; row += gridDim.x) work(row, Block());
}

struct Start {
  template <class Work>
  void operator()(const Work& work) const {
    // Each thread gets one pack, unless the row has more than the largest block has threads.
    const int64_t warps = (work.rows.skew + work.rows.width + kWarp * kLanes - 1) / (kWarp * kLanes);
    const int64_t threads = std::min<int64_t>(warps * kWarp, kMostThreads);
    run_rows<<<std::min(work.rows.size(), kMostBlocks), threads, 0, c10::cuda::getCurrentCUDAStream()>>>(work);
    C10_CUDA_KERNEL_LAUNCH_CHECK();
  }
};

}  // namespace

void launch_on_cuda(const RowKernel& kernel, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  std::visit(Start(), kernel);
}

}  // namespace pipewright::kernels::gpu
