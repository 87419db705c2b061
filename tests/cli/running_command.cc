#include "tests/cli/running_command.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/time/clock.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

namespace pipewright::cli {

bool eventually(absl::FunctionRef<bool()> condition) {
  for (const absl::Time deadline = absl::Now() + absl::Seconds(60); absl::Now() < deadline;) {
    if (condition()) return true;
    absl::SleepFor(absl::Milliseconds(10));
  }
  return false;
}

RunningCommand::RunningCommand(std::vector<std::string> arguments) {
  arguments.insert(arguments.begin(), PIPEWRIGHT_COMMAND);
  std::vector<char*> argv;
  for (std::string& argument : arguments) argv.push_back(argument.data());
  argv.push_back(nullptr);

  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, scratch_.write("out", "").c_str(), O_WRONLY | O_APPEND, 0);
  posix_spawn_file_actions_addopen(&files, STDERR_FILENO, scratch_.write("err", "").c_str(), O_WRONLY | O_APPEND, 0);
  ABSL_CHECK_EQ(posix_spawn(&id_, argv[0], &files, nullptr, argv.data(), environ), 0);
  posix_spawn_file_actions_destroy(&files);
}

RunningCommand::~RunningCommand() {
  if (id_ == 0) return;
  send(SIGKILL);
  waitpid(id_, nullptr, 0);
}

void RunningCommand::send(int signal) const {
  ABSL_CHECK_NE(id_, 0);
  kill(id_, signal);
}

std::vector<pid_t> RunningCommand::children() const {
  std::vector<pid_t> found;
  for (const std::filesystem::path& process : std::filesystem::directory_iterator("/proc")) {
    pid_t id = 0;
    if (!absl::SimpleAtoi(process.filename().string(), &id)) continue;
    std::ifstream status(process / "status");
    for (std::string line; std::getline(status, line);) {
      if (line == absl::StrCat("PPid:\t", id_)) found.push_back(id);
    }
  }
  return found;
}

Outcome RunningCommand::finish() {
  int status = 0;
  if (!eventually([&] { return waitpid(id_, &status, WNOHANG) == id_; })) {
    ADD_FAILURE() << "pipewright did not end in time";
    return {-1, out(), scratch_.read("err")};
  }
  id_ = 0;
  return {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status), out(), scratch_.read("err")};
}

}  // namespace pipewright::cli
