#pragma once

namespace pipewright {

// While any of these lives, SIGTERM and SIGUSR1 do not end the process; they are only noted.
class StopSignal {
 public:
  StopSignal();
  StopSignal(const StopSignal&) = delete;
  StopSignal& operator=(const StopSignal&) = delete;
  ~StopSignal();

  bool came() const;

 private:
  int earlier_;  // signals that came before it was made
};

}  // namespace pipewright
