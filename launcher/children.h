#pragma once

#include <sys/types.h>

#include <deque>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/relay.h"

namespace pipewright {

// This class starts child processes. Neither they nor the processes that they start can outlive the object.
//
// They share a process group with a keeper, a shell that does nothing but read a socket from this process. However this
// process ends, SIGKILL included, the kernel closes that socket, and the keeper kills the group. Only a descendant that
// moves to a group of its own, as a daemon does, escapes.
class Children {
 public:
  struct Exit {
    int index;  // Children are numbered in the order of spawning.
    bool by_signal;
    int code;  // The code is the signal if `by_signal` is set, and otherwise the exit status.
  };

  Children();
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;
  ~Children();

  // Looks `command[0]` up in PATH. Only the first child gets standard input, and only if that is not a terminal.
  void spawn(std::span<const std::string> command, std::span<const std::string> environment);
  void send(int signal) const;
  void kill(int index) const;
  // Returns whether the process is one of the children, or was started by one.
  bool include(pid_t id) const;

  // Returns the exit of a child that has ended, if there is one. Each exit is returned only once.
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

  pid_t keeper_;  // The keeper's id is also the id of the group.
  int keeper_socket_;
  std::vector<Child> children_;
  std::deque<Relay> relays_;
};

}  // namespace pipewright
