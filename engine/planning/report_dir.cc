#include "engine/planning/report_dir.h"

#include <absl/strings/str_cat.h>

#include "pipewright/error.h"
#include "proto/file_bytes.h"
#include "proto/files.h"
#include "report/html.h"

namespace pipewright {

std::filesystem::path report_folder(const proto::Config& config) {
  std::error_code error;
  std::filesystem::create_directories(config.report_dir(), error);
  if (error) throw Error(absl::StrCat("cannot make the report_dir ", config.report_dir(), ": ", error.message(), "."));
  return config.report_dir();
}

void report_graphs(const proto::Config& config, std::string_view recorded, std::string_view optimized) {
  proto::write_file(report_folder(config) / "graph-recorded.txt", recorded);
  proto::write_file(report_folder(config) / "graph-optimized.txt", optimized);
}

void report_trace(const proto::Config& config, const proto::Trace& trace) {
  proto::save(trace, report_folder(config) / "trace.pb");
}

void report_plan(const proto::Config& config, const proto::Plan& plan) {
  proto::save(plan, report_folder(config) / "plan.txtpb");
  proto::write_file(report_folder(config) / "report.html", html_report(plan, nullptr));
}

}  // namespace pipewright
