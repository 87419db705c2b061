#include <absl/strings/match.h>
#include <absl/time/clock.h>
#include <gmock/gmock.h>

#include <csignal>
#include <random>

#include "tests/cli/train_fixture.h"

namespace pipewright::cli {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
namespace fs = std::filesystem;

class Checkpoints : public Train {
 protected:
  std::vector<std::string> saving(int steps, int every) {
    return command({"-n", "2", "--checkpoint-dir", folder_, absl::StrCat("--steps=", steps),
                    absl::StrCat("--checkpoint-every=", every)});
  }

  std::string exported(const std::string& folder) {
    EXPECT_EQ(pipewright({"checkpoint", "export", folder, "--output", scratch_.path("out.safetensors")}).status, 0);
    return scratch_.read("out.safetensors");
  }

  std::string folder_ = scratch_.path("my run");
};

TEST_F(Checkpoints, ARunThatASignalStopsEndsWithTheSameBits) {
  // Under a wrapper that the signal would end.
  std::vector<std::string> wrapped = saving(100, 1000);
  wrapped.insert(wrapped.begin(), {"launch", "-n=2", "sh", "-c", "\"$0\" \"$@\"; exit", PIPEWRIGHT_COMMAND});
  RunningCommand job(wrapped);
  ASSERT_TRUE(eventually([&] { return absl::StrContains(job.out(), "loss"); }));
  job.send(SIGTERM);
  EXPECT_THAT(job.finish().out, HasSubstr("stopped by a signal"));
  EXPECT_THAT(pipewright(saving(100, 1000)).out, HasSubstr("resumed after step"));
  EXPECT_THAT(pipewright(saving(100, 1000)).out, HasSubstr("raise --steps"));

  const std::string stopped = std::exchange(folder_, scratch_.path("whole"));
  pipewright(saving(100, 1000));
  EXPECT_TRUE(exported(stopped) == exported(folder_));
}

TEST_F(Checkpoints, KilledAtFiftyMomentsWhileSavingItAlwaysResumes) {
  const auto drafts = [&] {
    std::set<fs::path> found;
    for (const fs::path& path : fs::directory_iterator(folder_)) {
      if (path.extension() == ".partial") found.insert(path);
    }
    return found;
  };
  ASSERT_EQ(pipewright(saving(1, 1)).status, 0);
  std::mt19937 random(0);
  // A kill counts only if it leaves a checkpoint half written or half deleted.
  for (int hits = 0, tries = 0, done = 1; hits < 50; ++tries) {
    ASSERT_LT(tries, 200);
    RunningCommand job(saving(100000, 1));
    ASSERT_TRUE(eventually([&] { return absl::StrContains(job.out(), "loss"); })) << job.finish().err;
    const std::vector<pid_t> ranks = job.children();
    for (const absl::Time deadline = absl::Now() + absl::Seconds(60); drafts().empty();)
      ASSERT_LT(absl::Now(), deadline);
    absl::SleepFor(absl::Microseconds(random() % 4000));
    for (const pid_t rank : ranks) kill(rank, SIGKILL);
    job.send(SIGKILL);
    const Outcome outcome = job.finish();
    EXPECT_THAT(outcome.err, Not(HasSubstr("older checkpoint")));
    int resumed = 0;
    const std::string line = outcome.out.substr(outcome.out.find("resumed"));
    ASSERT_EQ(std::sscanf(line.c_str(), "resumed after step %d", &resumed), 1);
    EXPECT_GE(resumed, std::exchange(done, resumed + 1));
    absl::SleepFor(absl::Milliseconds(50));
    hits += drafts().empty() ? 0 : 1;
  }
  EXPECT_EQ(pipewright({"checkpoint", "inspect", folder_}).status, 0);
}

TEST_F(Checkpoints, DamageIsNamedByEveryCommand) {
  pipewright(saving(2, 1));
  const std::string older = exported(folder_ + "/checkpoint-000001");
  fs::resize_file(folder_ + "/checkpoint-000002/part-00001.safetensors", 100);
  const auto names_it = HasSubstr("checkpoint-000002/part-00001.safetensors is cut off");
  const Outcome inspected = pipewright({"checkpoint", "inspect", folder_});
  EXPECT_EQ(inspected.status, 1);
  EXPECT_THAT(lines(inspected.out), ElementsAre(names_it, AllOf(HasSubstr("whole"), HasSubstr("adamw"))));
  EXPECT_TRUE(exported(folder_) == older);
  EXPECT_THAT(pipewright(saving(1, 1)).err, AllOf(names_it, HasSubstr("Resuming from an older checkpoint")));

  fs::remove(folder_ + "/checkpoint-000001/manifest.pb");
  EXPECT_THAT(pipewright(saving(5, 1)).err, HasSubstr("is whole"));
  EXPECT_THAT(pipewright({"checkpoint", "export", folder_, "--output", scratch_.path("x")}).err,
              HasSubstr("no checkpoint is whole"));
  EXPECT_THAT(pipewright({"checkpoint", "inspect", scratch_.path("none")}).err, HasSubstr("there is no checkpoint"));
}

TEST(Formats, TheCommandsOpenTheFirst) {
  EXPECT_THAT(pipewright({"checkpoint", "inspect", PIPEWRIGHT_FORMATS "/1/checkpoint-000001"}).out,
              AllOf(HasSubstr("whole, format 1"), HasSubstr("l3.weight")));
  EXPECT_THAT(pipewright({"plan", PIPEWRIGHT_FORMATS "/1/trace.pb", "--config", "partitions=2"}).out,
              AllOf(HasSubstr("l0"), HasSubstr("l3")));
}

}  // namespace
}  // namespace pipewright::cli
