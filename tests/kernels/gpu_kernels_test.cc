// The GPU's kernels, run by a team of real threads, so that their striding and their reductions are tested too.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <barrier>
#include <numeric>
#include <thread>
#include <vector>

#include "kernels/gpu/fusions.h"
#include "kernels/gpu/launcher.h"
#include "kernels/gpu_checks.h"

namespace pipewright::kernels::gpu {
namespace {

constexpr int kThreads = 9;  // This is more than the narrowest rows have packs.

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

class GpuKernels : public testing::Test {
 protected:
  ~GpuKernels() override { set_launcher(c10::kCPU, usual_); }

 private:
  Launcher usual_ = set_launcher(c10::kCPU, {launch_on_threads, launch_program_on_cpu});
};

TEST_F(GpuKernels, EqualTheUnfusedOperatorsWhenThreadsShareARow) {
  EXPECT_THAT(check_gpu_kernels(c10::kCPU), testing::IsEmpty());
}

TEST_F(GpuKernels, PacksCoverEachElementOnceAndOnlyARowsEndsAreShort) {
  std::array<float, kThreads> values{};
  std::barrier<> barrier(kThreads);
  for (const int64_t width : {1, 7, 8, 9, 264, 50'257}) {
    for (int skew = 0; skew < kLanes; ++skew) {
      SCOPED_TRACE(testing::Message() << "width " << width << ", skew " << skew);
      const Rows rows{3 * width + width / 2, width, skew};
      std::vector<int> visits(rows.count);
      for (int64_t row = 0; row < rows.size(); ++row) {
        for (int index = 0; index < kThreads; ++index) {
          rows.each(row, Member{index, values, barrier}, [&](Span i, Span columns) {
            ASSERT_THAT(i, testing::FieldsAre(row * width + columns.first, columns.size));
            const int64_t end = i.first + i.size;
            ASSERT_TRUE(columns.first == 0 || (i.first + skew) % kLanes == 0);
            ASSERT_TRUE(end % width == 0 || end == rows.count || (end + skew) % kLanes == 0);
            for (int lane = 0; lane < i.size; ++lane) ++visits.at(i.first + lane);
          });
        }
      }
      EXPECT_EQ(visits, std::vector(rows.count, 1));
    }
  }
}

TEST_F(GpuKernels, SkewIsTheDistanceFromAnAlignedPack) {
  Stored<c10::Half> halves[2];
  alignas(32) float singles[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) {
    EXPECT_EQ((Floats{&halves[i / kLanes].lanes[i % kLanes], Floats::Type::kHalf}.skew()), i % kLanes);
    EXPECT_EQ((Floats{&singles[i], Floats::Type::kFloat}.skew()), i % kLanes);
  }
}

// Each test has three random rows of one dtype and width, at an offset from aligned memory and between two margins.
class GpuKernelsInLayout : public GpuKernels,
                           public testing::WithParamInterface<std::tuple<at::ScalarType, int64_t, int64_t>> {
 protected:
  static constexpr double kMargin = 99;

  void SetUp() override { x_.copy_(exact_); }
  void TearDown() override {
    x_.fill_(kMargin);
    EXPECT_TRUE(storage_.eq(kMargin).all().item<bool>()) << "A kernel wrote outside its rows.";
  }

  const at::ScalarType dtype_ = std::get<0>(GetParam());
  const int64_t width_ = std::get<1>(GetParam());
  const int64_t offset_ = std::get<2>(GetParam());
  const at::Tensor exact_ = at::randn({3, width_}, at::detail::createCPUGenerator(0), dtype_).to(at::kDouble);
  const at::Tensor storage_ = at::full({3 * width_ + 3 * kLanes}, kMargin, dtype_);
  const at::Tensor x_ = storage_.narrow(0, kLanes + offset_, 3 * width_).view({3, width_});
};

TEST_P(GpuKernelsInLayout, CrossEntropyIsRightInEveryElement) {
  // The logits are far below zero, so that an unused lane would spoil their maximum and their sum.
  const at::Tensor logits = x_.sub_(120).to(at::kDouble).requires_grad_();
  const at::Tensor labels = at::tensor({width_ - 1, int64_t{-100}, int64_t{0}});
  const at::Tensor expected = at::cross_entropy_loss(logits, labels, {}, at::Reduction::None);
  expected.sum().backward();
  const at::Tensor losses = at::empty({3}, at::kFloat);
  cross_entropy(x_, labels, -100, losses);
  EXPECT_TRUE(losses.to(at::kDouble).allclose(expected, 1e-4));
  EXPECT_TRUE(x_.to(at::kDouble).allclose(logits.grad(), dtype_ == at::kFloat ? 1e-4 : 1e-2, 1e-7));
}

TEST_P(GpuKernelsInLayout, ScalingReachesEachElementOnce) {
  EXPECT_TRUE(scale_and_square(x_, 2).sum(at::kDouble).allclose((2 * exact_).square().sum()));
  EXPECT_TRUE(x_.to(at::kDouble).equal(2 * exact_));
}

INSTANTIATE_TEST_SUITE_P(, GpuKernelsInLayout,
                         testing::Combine(testing::Values(at::kFloat, at::kBFloat16, at::kHalf),
                                          testing::Values(3, 264, 50'257), testing::Values(0, 1, 4)));

}  // namespace
}  // namespace pipewright::kernels::gpu
