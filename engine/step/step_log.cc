#include "engine/step/step_log.h"

#include <algorithm>

#include "engine/transport/collectives.h"

namespace pipewright {
namespace {

using Span = proto::Run::Span;

// Moves time zero to the earliest start, and leaves out what the program did between train_step and update.
void align(proto::Run& run) {
  double first = 0;
  double trained = 0;
  double updating = INFINITY;
  for (const proto::Run::Rank& rank : run.ranks()) {
    for (const Span& span : rank.spans()) {
      first = std::min(first, span.start());
      if (span.kind() == Span::UPDATE) updating = std::min(updating, span.start());
      if (span.kind() != Span::UPDATE) trained = std::max(trained, span.finish());
    }
  }
  for (proto::Run::Rank& rank : *run.mutable_ranks()) {
    for (Span& span : *rank.mutable_spans()) {
      const double shift = (span.kind() == Span::UPDATE ? trained - updating : 0) - first;
      span.set_start(span.start() + shift);
      span.set_finish(span.finish() + shift);
      run.set_step_seconds(std::max(run.step_seconds(), span.finish()));
    }
  }
}

}  // namespace

StepLog::StepLog(int64_t step, double record_seconds, int64_t resident_bytes, at::Device device)
    : step_(step), resident_bytes_(resident_bytes), clock_(device), device_(device) {
  add(Span::RECORD, -record_seconds);
}

void StepLog::add(Span::Kind kind, double start) {
  Span& span = *own_.add_spans();
  span.set_kind(kind);
  span.set_start(start);
  span.set_finish(clock_.seconds());
}

void StepLog::add(const Action& action, double seconds) {
  static constexpr Span::Kind kKinds[] = {Span::FORWARD, Span::BACKWARD, Span::BACKWARD_INPUT, Span::BACKWARD_WEIGHTS};
  add(kKinds[static_cast<int>(action.kind)], clock_.seconds() - seconds);
  own_.mutable_spans()->rbegin()->set_stage(action.stage);
  own_.mutable_spans()->rbegin()->set_microbatch(action.microbatch);
}

void StepLog::end_train_step() {
  add(Span::REDUCE, own_.spans().rbegin()->finish());
  own_.set_peak_bytes(resident_bytes_ + memory_.peak());
  resident_bytes_ += memory_.bytes();
}

void StepLog::begin_update() {
  update_start_ = clock_.seconds();
  memory_ = MemoryMeter(device_);
}

proto::Run StepLog::gather(const Mesh& mesh) {
  add(Span::UPDATE, update_start_);
  own_.set_rank(mesh.job().rank());
  own_.set_partition(mesh.partition());
  own_.set_replica(mesh.replica());
  own_.set_peak_bytes(std::max(own_.peak_bytes(), resident_bytes_ + memory_.peak()));
  const std::vector<std::string> logs = all_gather(mesh.job().world(), own_.SerializeAsString());

  proto::Run run;
  run.set_step(step_);
  for (const std::string& log : logs) ABSL_CHECK(run.add_ranks()->ParseFromString(log));
  align(run);
  return run;
}

}  // namespace pipewright
