// On rank 0, this keeps the report and the timeline in the config's `report_dir` up to date while a model trains. A
// failure to write is only a warning.
#pragma once

#include "engine/device/mesh.h"
#include "engine/device/meters.h"
#include "proto/plan.pb.h"
#include "proto/run.pb.h"

namespace pipewright {

class RunReport {
 public:
  explicit RunReport(Mesh& mesh) : mesh_(mesh) {}
  RunReport(const RunReport&) = delete;
  RunReport& operator=(const RunReport&) = delete;
  ~RunReport();

  // The losses reach the file with the next step that is published, every few seconds, and at the end.
  void add_loss(uint64_t step, double loss);

  // Shows this step in place of the last one.
  void publish(const proto::Plan& plan, proto::Run run);

 private:
  bool is_wanted() const { return mesh_.job().rank() == 0 && !mesh_.config().report_dir().empty(); }
  void write(bool with_timeline);

  Mesh& mesh_;
  std::optional<proto::Plan> plan_;
  proto::Run run_;
  // Each point of the losses is the mean of this many, except the last, which has `in_last_point_` so far.
  int64_t in_point_ = 1;
  int64_t in_last_point_ = 1;
  bool is_outdated_ = false;
  Stopwatch since_writing_;
};

}  // namespace pipewright
