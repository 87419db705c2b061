// What goes into the config's `report_dir`. Rank 0 writes it all.
#pragma once

#include <optional>

#include "engine/device/meters.h"
#include "engine/model_core.h"
#include "proto/run.pb.h"
#include "proto/trace.pb.h"

namespace pipewright {

// Both throw an Error if they cannot write.
void report_trace(const proto::Config& config, const proto::Trace& trace);
void report_plan(const proto::Config& config, const proto::Plan& plan);

// One step on this rank, from the start of its train_step until the end of its update.
class StepLog {
 public:
  // `resident_bytes` are in the model's tensors now: parameters, buffers, gradients and optimizer state.
  StepLog(int64_t step, double record_seconds, int64_t resident_bytes, at::Device device);

  // A computation that has just finished.
  void add(const Action& action, double seconds);
  // What the program does between these two is left out.
  void end_train_step();
  void begin_update();

  // Collective, at the end of the update. Rewrites the report with every rank's log, and writes the timeline. Failing
  // to is only a warning.
  void publish(ModelCore& core);

 private:
  void add(proto::Run::Span::Kind kind, double start);

  int64_t step_;
  int64_t resident_bytes_;
  // Starts when the ranks have agreed, which is the one moment that they share.
  Stopwatch clock_;
  at::Device device_;
  MemoryMeter memory_{device_};
  double update_start_ = 0;
  proto::Run::Rank own_;
};

}  // namespace pipewright
