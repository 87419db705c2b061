// A small run of `pipewright train`.
#pragma once

#include <cstdio>

#include "tests/cli/running_command.h"

namespace pipewright::cli {

class Train : public testing::Test {
 protected:
  struct Losses {
    double first = 0;
    double last = 0;
  };

  Train() {
    for (int i = 0; i < 50; ++i) text_ += "A pipeline is as fast as its slowest stage. ";
    scratch_.write("text.txt", text_);
  }

  // Later flags replace earlier ones.
  std::vector<std::string> command(const std::vector<std::string>& flags, std::vector<std::string> arguments = {}) {
    arguments.insert(arguments.end(), {"train", "--data", scratch_.path("text.txt"), "--steps=5", "--batch-size=6",
                                       "--sequence-length=16"});
    arguments.insert(arguments.end(), flags.begin(), flags.end());
    return arguments;
  }
  Outcome train(const std::vector<std::string>& flags, const std::vector<std::string>& before = {}) {
    return pipewright(command(flags, before));
  }

  static Losses losses(const Outcome& outcome) {
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    // From the first summary to the end, so that a second rank's would show.
    const std::string summary = outcome.out.substr(std::min(outcome.out.find("first loss"), outcome.out.size()));
    EXPECT_EQ(lines(summary).size(), 1) << outcome.out;
    Losses losses;
    EXPECT_EQ(std::sscanf(summary.c_str(), "first loss %lf, last loss %lf", &losses.first, &losses.last), 2);
    return losses;
  }

  Scratch scratch_;
  std::string text_;
};

}  // namespace pipewright::cli
