// A log times one step, for the RunReport.
#pragma once

#include "engine/device/mesh.h"
#include "engine/device/meters.h"
#include "proto/run.pb.h"
#include "scheduler/schedule.h"

namespace pipewright {

// A StepLog covers one step on this rank, from the start of its train_step until the end of its update.
class StepLog {
 public:
  // `resident_bytes` are in the model's tensors now: parameters, buffers, gradients and optimizer state.
  StepLog(int64_t step, double record_seconds, int64_t resident_bytes, at::Device device);

  // Logs a computation that has just finished.
  void add(const Action& action, double seconds);
  // What the program does between these two is left out.
  void end_train_step();
  void begin_update();

  // Returns every rank's log. The call is collective, and comes at the end of the update.
  proto::Run gather(const Mesh& mesh);

 private:
  void add(proto::Run::Span::Kind kind, double start);

  int64_t step_;
  int64_t resident_bytes_;
  // The clock starts when the ranks have agreed, which is the one moment that they share.
  Stopwatch clock_;
  at::Device device_;
  MemoryMeter memory_{device_};
  double update_start_ = 0;
  proto::Run::Rank own_;
};

}  // namespace pipewright
