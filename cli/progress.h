#pragma once

#include <absl/time/time.h>

#include <cstdint>
#include <ostream>

namespace pipewright::cli {

// Shows how training goes: one line that is redrawn on a terminal, and otherwise a plain line every few seconds.
class Progress {
 public:
  Progress(std::ostream& out, bool is_terminal, int64_t steps, int64_t tokens_per_step)
      : out_(out), is_terminal_(is_terminal), steps_(steps), tokens_per_step_(tokens_per_step) {}
  ~Progress() { end_line(); }

  // Called after each step; the last adds a summary. Speeds leave out the first step, which also makes the plan.
  void record(double loss, absl::Time now);

 private:
  void end_line();

  std::ostream& out_;
  bool is_terminal_;
  int64_t steps_;
  int64_t tokens_per_step_;

  int64_t done_ = 0;
  double first_loss_ = 0;
  absl::Time first_done_;
  absl::Time shown_ = absl::InfinitePast();
  bool line_is_open_ = false;
};

}  // namespace pipewright::cli
