// NVRTC needs no GPU, so every build with CUDA can compile the generated kernels.
#include "kernels/cuda/nvrtc.h"

#include <gmock/gmock.h>

#include "tests/rows/random_rows.h"

namespace pipewright::testing {
namespace {

using kernels::gpu::compile_with_nvrtc;

TEST(Nvrtc, CompilesRandomKernelsForAmpereAndHopper) {
  std::set<std::string> texts;
  for (int seed = 0; seed < count_of_cases(20); ++seed) RandomRows(seed).add_kernels(texts);
  for (const std::string& text : texts) {
    for (const int capability : {80, 90})
      ASSERT_THAT(compile_with_nvrtc(text, capability), ::testing::StartsWith("\177ELF")) << text;
  }
  EXPECT_GT(texts.size(), 0);
  std::cout << texts.size() << " kernels\n";
}

TEST(Nvrtc, AnErrorComesWithTheLog) {
  EXPECT_THAT([] { compile_with_nvrtc("int x = missing;", 90); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::HasSubstr("missing")));
}

}  // namespace
}  // namespace pipewright::testing
