#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <cstdio>
#include <exception>

#include "cli/command.h"
#include "launcher/membership.h"
#include "pipewright/error.h"

namespace pipewright::cli {
namespace {

void print_help(std::span<const Command> commands, std::FILE* stream) {
  absl::FPrintF(stream, "Trains LibTorch models across pipeline stages and replicas.\n\n");
  absl::FPrintF(stream, "Usage: pipewright COMMAND [FLAGS]\n\nCommands:\n");
  for (const Command& command : commands) absl::FPrintF(stream, "  %-12s%s\n", command.name, command.summary);
  absl::FPrintF(stream,
                "\n`pipewright COMMAND --help` lists a command's flags; `pipewright --version` prints the version.\n");
}

int dispatch(std::vector<std::string> words) {
  const Command commands[] = {launch_command(),   train_command(),      plan_command(), calibrate_command(),
                              simulate_command(), checkpoint_command(), env_command()};
  if (words.size() == 2 && words[0] == "help") words = {words[1], "--help"};
  if (words.empty()) {
    print_help(commands, stderr);
    return 1;
  }
  if (words[0] == "--help" || words[0] == "-h" || words[0] == "help") {
    print_help(commands, stdout);
    return 0;
  }
  if (words[0] == "--version") {
    absl::PrintF("pipewright %s\n", PIPEWRIGHT_VERSION);
    return 0;
  }
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (names.emplace_back(command.name) != words[0]) continue;
    if (command.divert != nullptr) command.divert(std::span(words).subspan(1));
    return run(command, words);
  }
  throw Error(
      absl::StrCat("there is no command ", words[0], ".", suggestion(words[0], names), " See `pipewright --help`."));
}

}  // namespace
}  // namespace pipewright::cli

int main(int argc, char** argv) {
  try {
    return pipewright::cli::dispatch({argv + 1, argv + argc});
  } catch (const std::exception&) {
    if (!pipewright::Membership::report(std::current_exception())) {
      absl::FPrintF(stderr, "pipewright: %s\n", pipewright::message_of(std::current_exception()));
    }
    return 1;
  }
}
