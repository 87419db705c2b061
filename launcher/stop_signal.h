// SIGTERM and SIGUSR1, with which launchers and schedulers ask a job to save and stop.
#pragma once

#include <sys/types.h>

namespace pipewright {

// While any of these lives, the two signals do not end the process; they are only noted.
class StopSignal {
 public:
  StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  // Whether either would end this process now, because the program neither handles nor ignores them.
  static bool are_fatal();
  // Whether one was noted in the last minutes. The same signal may have ended the launcher or a wrapper script, and
  // that must not end a rank that is still saving.
  static bool is_stopping();

  bool came() const;
  // Returns the latest that came since this was last called, or 0.
  int take();

 private:
  int seen_;  // The count of signals when this was made or last taken from.
};

// For a process that works for a rank, such as a data loader's. It outlives a stop signal that is sent to the whole
// process group or job step, and still ends on a SIGTERM from that rank.
void leave_stop_signals_to(pid_t rank);

}  // namespace pipewright
