// Launchers and schedulers send SIGTERM or SIGUSR1 to ask a job to save and stop.
#pragma once

#include <sys/types.h>

namespace pipewright {

// While any StopSignal exists, the two signals do not end the process; they are only noted.
class StopSignal {
 public:
  StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  // Returns whether either signal would end this process now, because the program neither handles nor ignores them.
  static bool are_fatal();
  // Returns whether a stop signal was noted in the last minutes. The same signal may have ended the launcher or a
  // wrapper script, and that must not end a rank that is still saving.
  static bool is_stopping();

  bool came() const;
  // Returns the latest signal that came since this was last called, or 0.
  int take();

 private:
  int seen_;  // This holds the count of signals at construction or at the last `take`.
};

// Call in a process that works for a rank, such as a data loader's worker. The process then outlives a stop signal that
// is sent to the whole process group or job step, and still ends on a SIGTERM from that rank.
void leave_stop_signals_to(pid_t rank);

}  // namespace pipewright
