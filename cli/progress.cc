#include "cli/progress.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <string>
#include <utility>

namespace pipewright::cli {

void Progress::record(double loss, absl::Time now) {
  if (done_++ == earlier_) {
    first_loss_ = loss;
    first_done_ = now;
  }
  const bool is_last = done_ == steps_;
  if (!is_last && now - shown_ < (is_terminal_ ? absl::Milliseconds(100) : absl::Seconds(5))) return;
  shown_ = now;

  std::string line = absl::StrFormat("step %*d/%d  loss %.4f", absl::StrCat(steps_).size(), done_, steps_, loss);
  if (now > first_done_) {
    const absl::Duration per_step = (now - first_done_) / (done_ - earlier_ - 1);
    const absl::Duration left = absl::Ceil(per_step * (steps_ - done_), absl::Seconds(1));
    absl::StrAppendFormat(&line, "  %.0f tokens/s  %s left",
                          static_cast<double>(tokens_per_step_) / absl::ToDoubleSeconds(per_step),
                          left == absl::ZeroDuration() ? "0s" : absl::FormatDuration(left));
  }
  out_ << (is_terminal_ ? absl::StrCat("\r", line, "\x1B[K") : line + "\n");
  line_is_open_ = is_terminal_;

  if (is_last) say(absl::StrFormat("first loss %.4f, last loss %.4f", first_loss_, loss));
  out_.flush();
}

void Progress::say(std::string_view line) {
  end_line();
  out_ << line << '\n' << std::flush;
}

void Progress::end_line() {
  if (std::exchange(line_is_open_, false)) out_ << '\n' << std::flush;
}

}  // namespace pipewright::cli
