// The GPU's kernels, run by a team of real threads, so that their striding and their reductions are tested too.
#include <gmock/gmock.h>

#include <barrier>
#include <numeric>
#include <thread>

#include "kernels/gpu/checks.h"
#include "kernels/gpu/fusions.h"
#include "kernels/gpu/launcher.h"

namespace pipewright::kernels::gpu {
namespace {

constexpr int kThreads = 9;  // more than the narrowest row has columns

struct Member {
  int64_t first() const { return index; }
  int64_t step() const { return kThreads; }
  float sum(float value) const { return reduce(value, std::plus()); }
  float max(float value) const { return reduce(value, fmaxf); }

  template <class Combine>
  float reduce(float value, Combine combine) const {
    values[index] = value;
    barrier.arrive_and_wait();
    value = std::accumulate(values.begin() + 1, values.end(), values[0], combine);
    barrier.arrive_and_wait();
    return value;
  }

  int index;
  std::array<float, kThreads>& values;
  std::barrier<>& barrier;
};

void launch_on_threads(const RowKernel& kernel, c10::Device /*device*/) {
  std::array<float, kThreads> values{};
  std::barrier<> barrier(kThreads);
  std::array<std::jthread, kThreads> threads;
  for (int index = 0; index < kThreads; ++index) {
    threads[index] = std::jthread([&, index] {
      std::visit(
          [&](const auto& work) {
            for (int64_t row = 0; row < work.rows.size(); ++row) work(row, Member{index, values, barrier});
          },
          kernel);
    });
  }
}

TEST(GpuKernels, EqualTheUnfusedOperatorsWhenThreadsShareARow) {
  const Launcher usual = set_launcher(c10::kCPU, launch_on_threads);
  EXPECT_THAT(check_fusions(c10::kCPU), testing::IsEmpty());
  set_launcher(c10::kCPU, usual);
}

TEST(GpuKernels, DropoutKeepsTheMeanAndEachSeedDrawsAnew) {
  const auto mask = [](uint64_t seed) { return drop({0.25, seed}, at::ones({100'000}), {}, at::kFloat); };
  EXPECT_NEAR(mask(1).eq(0).to(at::kFloat).mean().item<double>(), 0.25, 0.005);
  EXPECT_NEAR(mask(1).mean().item<double>(), 1, 0.007);
  EXPECT_NEAR((mask(1) * mask(2)).mean().item<double>(), 1, 0.01);
}

}  // namespace
}  // namespace pipewright::kernels::gpu
