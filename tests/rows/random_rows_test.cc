// Random row programs against plain LibTorch, on each back end.
#include "tests/rows/random_rows.h"

#include <gmock/gmock.h>

#include <deque>

#include "tests/rows/host_twin.h"

namespace pipewright::testing {
namespace {

TEST(RandomRows, AreExactOnTheCpuUnfusedAndAsHostTwinsOfTheGpuKernels) {
  constexpr size_t kAtOnce = 50;
  const int wanted = count_of_cases(200);
  int compared = 0;
  size_t kernels = 0;
  uint64_t seed = 0;
  while (compared < wanted && !HasFailure()) {
    std::deque<RandomRows> cases;
    std::set<std::string> texts;
    while (cases.size() < kAtOnce) {
      ASSERT_LT(seed, 1.25 * (compared + kAtOnce)) << "too many cases are set aside";
      cases.emplace_back(seed++).is_well_conditioned() ? cases.back().add_kernels(texts) : cases.pop_back();
    }
    const HostTwins twins(texts);
    for (RandomRows& test : cases) {
      EXPECT_EQ(test.mismatch(), "") << "on the CPU";
      {
        const ProgramLauncher failing([](const kernels::rows::Launch&) { return "this test refuses"; });
        EXPECT_EQ(test.mismatch(), "") << "unfused";
      }
      const ProgramLauncher on_host(
          [&](const kernels::rows::Launch& launch) { return twins.run(launch), std::nullopt; });
      EXPECT_EQ(test.mismatch(), "") << "as host twins";
    }
    compared += kAtOnce;
    kernels += texts.size();
  }
  EXPECT_GT(kernels, compared);
  std::cout << compared << " compared, with " << kernels << " kernels; " << seed - compared << " ill-conditioned\n";
}

}  // namespace
}  // namespace pipewright::testing
