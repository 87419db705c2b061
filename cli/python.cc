#include "cli/python.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "pipewright/error.h"

namespace pipewright::cli {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(), [](std::string& word) { return word.data(); });
  return pointers;
}

[[noreturn]] void refuse_interpreter(const std::string& name, int error) {
  throw Error(absl::StrCat("--model needs Python, and ", name, " cannot be started: ", std::strerror(error),
                           ". Name an interpreter that has Pipewright in PIPEWRIGHT_PYTHON."));
}

}  // namespace

// The current folder may be the model's own, so nothing is imported from it.
std::vector<std::string> python_command(std::string_view module, std::span<const std::string> arguments) {
  const char* python = std::getenv("PIPEWRIGHT_PYTHON");
  std::vector<std::string> command{
      python != nullptr ? python : "python3", "-c",
      absl::StrCat("import sys; sys.path = [folder for folder in sys.path if folder]; from pipewright.", module,
                   " import main; main()")};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return command;
}

int run_python(std::vector<std::string> command) {
  const std::vector<char*> arguments = pointers_to(command);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  if (const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ))
    refuse_interpreter(command[0], error);
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

void become_python(std::vector<std::string> command) {
  setenv("PIPEWRIGHT_COMMAND", std::filesystem::read_symlink("/proc/self/exe").c_str(), /*replace=*/1);
  execvp(command[0].c_str(), pointers_to(command).data());
  refuse_interpreter(command[0], errno);
}

}  // namespace pipewright::cli
