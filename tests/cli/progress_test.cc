#include "cli/progress.h"

#include <gtest/gtest.h>

#include <sstream>

namespace pipewright::cli {
namespace {

absl::Time second(int count) { return absl::FromUnixSeconds(count); }

TEST(Progress, WritesAPlainLineEveryFewSecondsAndASummary) {
  std::ostringstream out;
  Progress progress(out, /*is_terminal=*/false, /*earlier=*/0, /*steps=*/5, /*tokens_per_step=*/100);
  for (int step = 0; step < 5; ++step) progress.record(5 - step, second(2 * step));
  EXPECT_EQ(out.str(),
            "step 1/5  loss 5.0000\n"
            "step 4/5  loss 2.0000  50 tokens/s  2s left\n"
            "step 5/5  loss 1.0000  50 tokens/s  0s left\n"
            "first loss 5.0000, last loss 1.0000\n");
}

TEST(Progress, TakesItsSpeedFromTheStepsSinceARestart) {
  std::ostringstream out;
  Progress progress(out, /*is_terminal=*/false, /*earlier=*/7, /*steps=*/10, /*tokens_per_step=*/100);
  progress.record(5, second(0));
  progress.record(4, second(10));
  EXPECT_EQ(out.str(), "step  8/10  loss 5.0000\nstep  9/10  loss 4.0000  10 tokens/s  10s left\n");
}

TEST(Progress, RedrawsOneLineOnATerminalAndEndsItIfTrainingStops) {
  std::ostringstream out;
  {
    Progress progress(out, /*is_terminal=*/true, /*earlier=*/0, /*steps=*/92, /*tokens_per_step=*/100);
    progress.record(5, second(0));
    progress.record(4, second(1));
  }
  EXPECT_EQ(out.str(), "\rstep  1/92  loss 5.0000\x1B[K\rstep  2/92  loss 4.0000  100 tokens/s  1m30s left\x1B[K\n");
}

}  // namespace
}  // namespace pipewright::cli
