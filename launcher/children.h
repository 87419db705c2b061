#pragma once

#include <sys/types.h>

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/relay.h"

namespace pipewright {

// Processes that cannot outlive this object, nor can the processes that they start.
//
// They share a process group with a keeper, a shell that does nothing but read a socket from this process. However this
// process ends, SIGKILL included, the kernel closes that socket, and the keeper kills the group. Only a descendant that
// moves to a group of its own, as a daemon does, escapes.
class Children {
 public:
  struct Exit {
    int index;  // In the order of spawning.
    bool by_signal;
    int code;  // The exit status, or the signal.
  };

  Children();
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children();

  // Looks `command[0]` up in PATH. Only the first child gets standard input, and only if that is not a terminal.
  void spawn(std::span<const std::string> command, std::span<const std::string> environment);
  void send(int signal) const;
  void kill(int index) const;
  // Whether that process is one of these, or one that they started.
  bool include(pid_t id) const;

  // A child that has ended since it was last asked about.
  std::optional<Exit> take_exit();
  std::string end_of_stderr(int index) { return relays_[index].tail(); }
  int count() const { return static_cast<int>(children_.size()); }
  int running() const;

 private:
  // An ended child stays unreaped until the destructor, so that its id is never another process's when it is signalled.
  struct Child {
    pid_t id;
    bool ended = false;
  };

  pid_t keeper_;  // Also the id of the group.
  int keeper_socket_;
  std::vector<Child> children_;
  std::deque<Relay> relays_;
};

}  // namespace pipewright
