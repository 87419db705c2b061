#include "launcher/children.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "pipewright/error.h"

namespace pipewright {
namespace {

// The keeper says when it is ready. It then collects the children's ids, because a wrapper such as timeout(1) makes
// itself a group's leader.
constexpr const char* kKeeperScript =
    "trap '' HUP INT QUIT TERM TSTP USR1 USR2; echo; "
    "while read -r id; do ids=\"$ids $id -$id\"; done; kill -s KILL -- $ids 0 2>/dev/null";

[[noreturn]] void cannot_start(const std::string& program, int error) {
  const char* remedy = "";
  if (error == ENOENT) remedy = " Give its path, such as ./program, or a name that is in PATH.";
  if (error == EACCES || error == ENOEXEC)
    remedy = " It must be an executable file; put a script after its interpreter.";
  throw Error(absl::StrCat("cannot start ", program, ": ", std::generic_category().message(error), ".", remedy));
}

std::vector<char*> pointers_to(std::span<const std::string> strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

struct SpawnOptions {
  pid_t group = 0;  // The value 0 starts a new process group.
  int input = -1;   // The value -1 stands for /dev/null.
  int output = STDOUT_FILENO;
  int errors = STDERR_FILENO;
};

pid_t spawn_process(std::span<const std::string> command, std::span<const std::string> environment,
                    const SpawnOptions& options) {
  posix_spawn_file_actions_t files;
  posix_spawnattr_t attributes;
  posix_spawn_file_actions_init(&files);
  posix_spawnattr_init(&attributes);
  const absl::Cleanup release = [&] {
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
  };

  if (options.input < 0) {
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  } else if (options.input != STDIN_FILENO) {
    posix_spawn_file_actions_adddup2(&files, options.input, STDIN_FILENO);
  }
  if (options.output != STDOUT_FILENO) posix_spawn_file_actions_adddup2(&files, options.output, STDOUT_FILENO);
  if (options.errors != STDERR_FILENO) posix_spawn_file_actions_adddup2(&files, options.errors, STDERR_FILENO);

  // The group is not the terminal's foreground one. It inherits these signals as ignored, so touching the terminal
  // cannot stop it.
  const absl::Cleanup heed = [on_read = std::signal(SIGTTIN, SIG_IGN), on_write = std::signal(SIGTTOU, SIG_IGN)] {
    std::signal(SIGTTIN, on_read);
    std::signal(SIGTTOU, on_write);
  };
  sigset_t blocked, restored;
  sigemptyset(&blocked);
  sigemptyset(&restored);
  for (const int signal : {SIGINT, SIGQUIT, SIGTERM, SIGPIPE}) sigaddset(&restored, signal);
  posix_spawnattr_setsigmask(&attributes, &blocked);
  posix_spawnattr_setsigdefault(&attributes, &restored);
  posix_spawnattr_setpgroup(&attributes, options.group);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF | POSIX_SPAWN_SETPGROUP);

  pid_t id = 0;
  const int error = posix_spawnp(&id, command.front().c_str(), &files, &attributes, pointers_to(command).data(),
                                 pointers_to(environment).data());
  if (error != 0) cannot_start(command.front(), error);
  return id;
}

void reap(pid_t id) {
  while (waitpid(id, nullptr, 0) < 0 && errno == EINTR) continue;
}

}  // namespace

Children::Children() {
  // If SIGCHLD is ignored, the kernel discards exit statuses.
  if (struct sigaction action{}; sigaction(SIGCHLD, nullptr, &action) == 0 && action.sa_handler == SIG_IGN)
    std::signal(SIGCHLD, SIG_DFL);
  const std::string keeper[] = {"/bin/sh", "-c", kKeeperScript};
  int ends[2];
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0) cannot_start(keeper[0], errno);
  keeper_socket_ = ends[0];
  {
    const absl::Cleanup close_theirs = [&] { close(ends[1]); };
    absl::Cleanup close_ours = [&] { close(ends[0]); };
    keeper_ = spawn_process(keeper, {}, {.input = ends[1], .output = ends[1]});
    std::move(close_ours).Cancel();
  }
  for (char ready = 0; read(keeper_socket_, &ready, 1) < 0 && errno == EINTR;) continue;
}

Children::~Children() {
  send(SIGKILL);
  for (const Child& child : children_) reap(child.id);
  reap(keeper_);
  close(keeper_socket_);
}

void Children::spawn(std::span<const std::string> command, std::span<const std::string> environment) {
  const bool reads_input = children_.empty() && !isatty(STDIN_FILENO);
  children_.push_back({spawn_process(
      command, environment,
      {.group = keeper_, .input = reads_input ? STDIN_FILENO : -1, .errors = relays_.emplace_back().input()})});
  const std::string line = absl::StrCat(children_.back().id, "\n");
  ::send(keeper_socket_, line.data(), line.size(), MSG_NOSIGNAL);
}

void Children::send(int signal) const {
  ::kill(-keeper_, signal);
  for (const Child& child : children_) ::kill(-child.id, signal);
}

void Children::kill(int index) const { ::kill(children_[index].id, SIGKILL); }

bool Children::include(pid_t id) const {
  const pid_t group = id > 0 ? getpgid(id) : -1;
  return group == keeper_ || std::ranges::count(children_, group, &Child::id) > 0;
}

std::optional<Children::Exit> Children::take_exit() {
  for (int index = 0; Child& child : children_) {
    siginfo_t info{};
    if (!child.ended && waitid(P_PID, child.id, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0) {
      child.ended = true;
      return Exit{index, info.si_code != CLD_EXITED, info.si_status};
    }
    ++index;
  }
  return std::nullopt;
}

int Children::running() const { return static_cast<int>(std::ranges::count(children_, false, &Child::ended)); }

}  // namespace pipewright
