#include "engine/parameters/scale_and_square.h"

#include <ATen/ATen.h>

#include "kernels/gpu/fusions.h"

namespace pipewright {

at::Tensor scale_and_square(const RankDevice& device, const at::Tensor& gradient, double factor) {
  if (!gradient.is_cpu() && kernels::gpu::takes(gradient.scalar_type()) && gradient.is_non_overlapping_and_dense() &&
      !device.faulty_fusions().contains("gradient_pass")) {
    return kernels::gpu::scale_and_square(gradient, factor);
  }
  if (factor != 1) gradient.mul_(factor);
  // A norm in fp32 loses digits over tens of millions of elements, so it is taken by blocks and summed in double.
  constexpr int64_t kBlock = 4096;
  const at::Tensor flat = (gradient.element_size() < 4 ? gradient.to(at::kFloat) : gradient).reshape({-1});
  const int64_t whole = flat.numel() / kBlock * kBlock;
  at::Tensor sum = flat.slice(0, whole).norm().to(at::kDouble).square();
  if (whole > 0) sum += flat.slice(0, 0, whole).view({-1, kBlock}).norm(2, {1}).to(at::kDouble).square().sum();
  return sum.view({1});
}

at::Tensor total_of_squares(const RankDevice& device, const std::vector<at::Tensor>& sums) {
  if (sums.empty()) return at::zeros({1}, at::device(device.get()).dtype(at::kDouble));
  return at::cat(sums).sum(0, /*keepdim=*/true, at::kDouble);
}

}  // namespace pipewright
