#include "engine/step/run_report.h"

#include "engine/planning/report_dir.h"
#include "launcher/failure.h"
#include "proto/file_bytes.h"
#include "report/chrome_trace.h"
#include "report/html.h"

namespace pipewright {
namespace {

constexpr int kMostPoints = 1024;
constexpr double kSecondsBetweenWrites = 30;

void merge_pairs(google::protobuf::RepeatedPtrField<proto::Run::Loss>& points) {
  for (int i = 0; i < points.size(); i += 2) {
    const double mean = (points[i].loss() + points[i + 1].loss()) / 2;
    points[i / 2].set_step(points[i + 1].step());
    points[i / 2].set_loss(mean);
  }
  points.DeleteSubrange(points.size() / 2, points.size() / 2);
}

}  // namespace

RunReport::~RunReport() {
  // The program may have removed the folder by now, and there is nobody left to tell of a failure.
  failure_of([&] {
    if (is_outdated_ && std::filesystem::exists(mesh_.config().report_dir())) write(/*with_timeline=*/false);
  });
}

void RunReport::add_loss(uint64_t step, double loss) {
  if (!is_wanted()) return;
  if (in_last_point_ == in_point_) {
    if (run_.losses_size() == kMostPoints) {
      merge_pairs(*run_.mutable_losses());
      in_point_ *= 2;
    }
    run_.add_losses();
    in_last_point_ = 0;
  }
  proto::Run::Loss& last = *run_.mutable_losses()->rbegin();
  last.set_step(static_cast<int64_t>(step));
  last.set_loss(last.loss() + (loss - last.loss()) / static_cast<double>(++in_last_point_));
  is_outdated_ = true;
  if (since_writing_.seconds() > kSecondsBetweenWrites) write(/*with_timeline=*/false);
}

void RunReport::publish(const proto::Plan& plan, proto::Run run) {
  if (!is_wanted()) return;
  run.mutable_losses()->Swap(run_.mutable_losses());
  run_ = std::move(run);
  plan_ = plan;
  write(/*with_timeline=*/true);
}

void RunReport::write(bool with_timeline) try {
  if (!plan_) return;
  is_outdated_ = false;
  since_writing_ = Stopwatch();
  const std::filesystem::path folder = report_folder(mesh_.config());
  proto::write_file(folder / "report.html", html_report(*plan_, &run_));
  if (with_timeline) proto::write_file(folder / "timeline.json", chrome_trace(*plan_, run_));
} catch (const Error& error) {
  mesh_.warn_once("report", error.what());
}

}  // namespace pipewright
