#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <ostream>
#include <string_view>

namespace pipewright::cli {

// Progress shows how training goes. It redraws one line on a terminal, and otherwise prints a line every few seconds.
class Progress {
 public:
  // `earlier` of the `steps` were taken before a restart.
  Progress(std::ostream& out, bool is_terminal, int64_t earlier, int64_t steps, int64_t tokens_per_step)
      : out_(out), is_terminal_(is_terminal), earlier_(earlier), steps_(steps), tokens_per_step_(tokens_per_step) {}
  ~Progress() { end_line(); }

  // Call after each step. The last call adds a summary. Speeds leave out the first step, which also makes the plan.
  void record(double loss, absl::Time now);
  // Prints a line of its own, which is not redrawn.
  void say(std::string_view line);

 private:
  void end_line();

  std::ostream& out_;
  bool is_terminal_;
  int64_t earlier_;
  int64_t steps_;
  int64_t tokens_per_step_;

  int64_t done_ = earlier_;
  double first_loss_ = 0;
  absl::Time first_done_;
  absl::Time shown_ = absl::InfinitePast();
  bool line_is_open_ = false;
};

}  // namespace pipewright::cli
