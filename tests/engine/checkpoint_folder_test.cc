// A folder of checkpoints is shared with other programs, and with whatever the user puts there.
#include <fstream>

#include "checkpoint/folder.h"
#include "tests/engine/resumable.h"

namespace pipewright::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
namespace fs = std::filesystem;

class CheckpointFolder : public ::testing::Test {
 protected:
  void add_files(const std::vector<fs::path>& files) const {
    folder_.alone([&] {
      for (const fs::path& file : files) {
        fs::create_directories((run_ / file).parent_path());
        std::ofstream(run_ / file) << "not ours";
      }
    });
  }

  void save_three_times() {
    for (int i = 0; i < 3; ++i) {
      ++start_.done;
      start_.save(run_, 1);
    }
  }

  SharedFolder folder_;
  fs::path run_ = folder_ / "run";
  Start start_{pipeline(""), 1};
};

TEST_F(CheckpointFolder, WhatOthersWroteUnderOurNamesStays) {
  const std::vector<fs::path> files{"checkpoint-100000/model.safetensors",
                                    "checkpoint-100500/model.safetensors",
                                    "checkpoint-000001/optimizer.pt",
                                    "checkpoint-000002.partial/manifest.pb",
                                    "checkpoint-000004",
                                    "notes.txt"};
  add_files(files);
  save_three_times();
  for (const fs::path& file : files) EXPECT_TRUE(fs::exists(run_ / file)) << file;
  EXPECT_EQ(names_in(run_).size(), files.size() + 1);
  start_.resume(run_);
  EXPECT_EQ(start_.done, 3);
}

TEST_F(CheckpointFolder, ALookalikeALinkAndACopyAreNotOursToDelete) {
  start_.save(folder_ / "other");
  add_files({"checkpoint-000002/manifest.pb", "checkpoint-000002/part-00000.safetensors"});
  folder_.alone([&] {
    fs::create_directory_symlink(folder_ / "other/checkpoint-000001", run_ / "checkpoint-000001");
    fs::copy(folder_ / "other/checkpoint-000001", run_ / "checkpoint-000003");
  });
  save_three_times();
  EXPECT_THAT(names_in(run_),
              ElementsAre("checkpoint-000001", "checkpoint-000002", "checkpoint-000003", "checkpoint-000006"));
  EXPECT_EQ(names_in(run_ / "checkpoint-000002").size(), 2);
  for (const char* name : {"checkpoint-000001", "checkpoint-000003"}) EXPECT_TRUE(start_.model.resume(run_ / name, {}));
}

TEST_F(CheckpointFolder, WhatTheUserAddedToOneOfOursKeepsItsPath) {
  start_.save(run_);
  add_files({"checkpoint-000001/scheduler.pt", "checkpoint-000001/tokenizer/vocab.json"});
  save_three_times();
  EXPECT_THAT(names_in(run_), ElementsAre("checkpoint-000001", "checkpoint-000004"));
  EXPECT_THAT(names_in(run_ / "checkpoint-000001"), ElementsAre("scheduler.pt", "tokenizer"));
}

TEST_F(CheckpointFolder, OneOfTheFirstFormatGivesWayAsAnyOfOursDoes) {
  folder_.alone([&] {
    fs::create_directory(run_);
    fs::copy(PIPEWRIGHT_FORMATS "/1/checkpoint-000001", run_ / "checkpoint-000001");
  });
  start_.save(run_, 1);
  EXPECT_THAT(names_in(run_), ElementsAre("checkpoint-000002"));
}

TEST_F(CheckpointFolder, NothingIsDeletedForOneThatCannotBeReadBack) {
  start_.save(run_);
  folder_.alone([&] {
    proto::Checkpoint manifest;
    manifest.set_format(kCheckpointFormat);
    manifest.add_parts();
    EXPECT_THAT(error_of([&] { commit_checkpoint(begin_checkpoint(run_), manifest, 1, {}); }), HasSubstr("part-00000"));
    EXPECT_THAT(checkpoints_at(run_), ElementsAre(run_ / "checkpoint-000001"));
  });
}

TEST_F(CheckpointFolder, ResumingNamesWhatOthersWroteBeforeItStartsAfresh) {
  const Warnings warnings;
  add_files({"train.log", "ids.bin"});
  EXPECT_FALSE(start_.model.resume(run_, {}));
  EXPECT_EQ(warnings.count("nothing is resumed"), 0);

  add_files({"checkpoint-500/model.safetensors", "checkpoint-100000/model.safetensors", "global_step9/states.pt"});
  EXPECT_FALSE(start_.model.resume(run_, {}));
  EXPECT_EQ(warnings.count(R"("checkpoint-100000", "checkpoint-500", "global_step9")"), 1);
  EXPECT_FALSE(start_.model.resume(run_ / "checkpoint-500", {}));
  EXPECT_EQ(warnings.count(R"(It holds "model.safetensors")"), 1);
}

}  // namespace
}  // namespace pipewright::testing
