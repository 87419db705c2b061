// This file defines a subcommand of `pipewright` and reads its arguments.
#pragma once

#include <absl/flags/commandlineflag.h>
#include <absl/flags/flag.h>
#include <absl/flags/reflection.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace pipewright::cli {

struct Arguments {
  std::vector<std::string> all;       // These are all the words after `pipewright`.
  std::vector<std::string> operands;  // An operand is a word that is neither a flag nor a flag's value.
};

struct Command {
  struct Flag {
    template <class T>
    Flag(const absl::Flag<T>& defined, std::string_view placeholder = "")
        : flag(absl::FindCommandLineFlag(absl::GetFlagReflectionHandle(defined).Name())), placeholder(placeholder) {}

    absl::CommandLineFlag* flag;
    std::string_view placeholder;  // The help shows it as the FILE in --data FILE. A switch has none.
  };

  std::string_view name;
  std::string_view summary;
  std::string_view usage;
  std::string details;
  std::vector<Flag> flags;
  // If this is false, the first operand ends the flags, since what follows may be another program's.
  bool flags_follow_operands = false;
  // Runs the command and returns the exit status.
  int (*run)(const Arguments&);
  // If this is set, it sees the words after the command's name first, and may replace the process.
  void (*divert)(std::span<const std::string>) = nullptr;
};

Command calibrate_command();
Command checkpoint_command();
Command env_command();
Command launch_command();
Command plan_command();
Command simulate_command();
Command train_command();

// Sets the command's flags from `all`, and runs it or prints its help.
int run(const Command& command, std::span<const std::string> all);

// Returns " Did you mean ...?", or an empty string if no name is close.
std::string suggestion(std::string_view typed, std::span<const std::string> names);

}  // namespace pipewright::cli
