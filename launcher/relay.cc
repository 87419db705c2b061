#include "launcher/relay.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <csignal>
#include <span>
#include <system_error>

#include "pipewright/error.h"

namespace pipewright {
namespace {

constexpr size_t kTailBytes = 4000;
constexpr size_t kTailLines = 15;

}  // namespace

Relay::Relay() {
  if (pipe2(ends_, O_CLOEXEC) != 0) {
    throw Error(absl::StrCat("cannot open a pipe for a rank: ", std::generic_category().message(errno),
                             ". Raise `ulimit -n`, or start fewer ranks."));
  }
  thread_ = std::thread([this] {
    // Whoever reads this process's standard error may have gone.
    sigset_t broken_pipe;
    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, nullptr);
    for (pollfd pipe{.fd = ends_[0], .events = POLLIN}; !stop_; drain()) poll(&pipe, 1, 100);
    drain();
  });
}

Relay::~Relay() {
  stop_ = true;
  close(ends_[1]);
  thread_.join();
  close(ends_[0]);
}

void Relay::drain() {
  const std::scoped_lock lock(mutex_);
  int waiting = 0;
  if (ioctl(ends_[0], FIONREAD, &waiting) != 0 || waiting == 0) return;
  std::string bytes(waiting, '\0');
  bytes.resize(std::max<ssize_t>(read(ends_[0], bytes.data(), bytes.size()), 0));
  std::fwrite(bytes.data(), 1, bytes.size(), stderr);
  tail_ += bytes;
  tail_.erase(0, tail_.size() - std::min(tail_.size(), kTailBytes));
}

std::string Relay::tail() {
  drain();
  const std::scoped_lock lock(mutex_);
  const std::vector<std::string_view> lines = absl::StrSplit(tail_, absl::ByAnyChar("\r\n"), absl::SkipWhitespace());
  return absl::StrJoin(std::span(lines).last(std::min(lines.size(), kTailLines)), "\n");
}

}  // namespace pipewright
