#pragma once

#include <absl/functional/function_ref.h>
#include <absl/strings/str_split.h>
#include <sys/types.h>

#include <string>
#include <vector>

#include "tests/cli/scratch.h"

namespace pipewright::cli {

// Whether `condition` came true before a generous deadline.
bool eventually(absl::FunctionRef<bool()> condition);

inline std::vector<std::string> lines(std::string_view text) { return absl::StrSplit(text, '\n', absl::SkipEmpty()); }

struct Outcome {
  int status;  // As a shell gives it: 128 plus the signal for a process that was killed.
  std::string out;
  std::string err;
};

// The `pipewright` program in a process of its own, which is killed if it outlasts the deadline or the test.
class RunningCommand {
 public:
  explicit RunningCommand(std::vector<std::string> arguments);
  ~RunningCommand();

  void send(int signal) const;
  // The processes that it has started.
  std::vector<pid_t> children() const;
  std::string out() const { return scratch_.read("out"); }
  Outcome finish();

 private:
  Scratch scratch_;
  pid_t id_ = 0;
};

inline Outcome pipewright(std::vector<std::string> arguments) { return RunningCommand(std::move(arguments)).finish(); }

}  // namespace pipewright::cli
