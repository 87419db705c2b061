#include "cli/plan_source.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <google/protobuf/util/message_differencer.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "cli/python.h"
#include "partitioner/prices.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/files.h"
#include "proto/profiles.h"

namespace pipewright::cli {
namespace {

using proto::Config;

// Returns the settings of `asked` that differ from what the trace was recorded with.
Config unanswered(const Config& recorded, const Config& asked) {
  Config both = recorded;
  both.MergeFrom(asked);
  both.set_device(recorded.device());
  const Config before = proto::recording_settings(recorded);
  Config differing = proto::recording_settings(both);
  for (int i = 0; i < Config::descriptor()->field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = Config::descriptor()->field(i);
    if (google::protobuf::util::MessageDifferencer().CompareWithFields(before, differing, {field}, {field}))
      Config::GetReflection()->ClearField(&differing, field);
  }
  return differing;
}

void check_answers(const proto::Trace& trace, const Config& config) {
  const std::string settings = proto::to_settings(unanswered(trace.settings(), config));
  if (!settings.empty() && trace.has_settings()) {
    throw Error(absl::StrCat("the trace cannot answer for ", settings,
                             ", since it was recorded under other settings. Record it again under that config."));
  }
  if (!settings.empty()) {
    absl::FPrintF(stderr,
                  "pipewright: this trace does not say what it was recorded with. The plan is for that, and "
                  "takes no account of %s.\n",
                  settings);
  }
  if (!config.hardware().empty() && !trace.has_hardware()) {
    throw Error(
        "this trace has only the times of the machine that recorded it, so it cannot answer for other "
        "hardware. Record it again with this version of Pipewright.");
  }
}

}  // namespace

proto::Trace trace_model(const ModelRequest& request, const Config& config) {
  std::string folder = std::filesystem::temp_directory_path() / "pipewright-plan-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr)
    throw Error(absl::StrCat("cannot make ", folder, ": ", std::strerror(errno), ". Name another folder in TMPDIR."));
  const absl::Cleanup remove = [&] {
    std::error_code error;
    std::filesystem::remove_all(folder, error);
  };
  const std::string file = folder + "/trace.pb";
  const std::string arguments[] = {"--model=" + request.folder_or_hub_name,
                                   absl::StrCat("--sequence-length=", request.sequence_length),
                                   absl::StrCat("--batch-size=", request.batch_size),
                                   absl::StrCat("--ranks=", request.ranks),
                                   "--config=" + proto::to_string(config),
                                   "--output=" + file};
  const int status = run_python(python_command("_trace_model", arguments));
  if (status == 0) return proto::load_trace(file);
  throw Error(absl::StrCat(request.folder_or_hub_name,
                           " could not be traced, for the reason above. --model needs a "
                           "Python with pipewright and transformers, which PIPEWRIGHT_PYTHON may name."));
}

Config reconcile(proto::Trace& trace, const Config& config) {
  check_answers(trace, config);
  if (!config.hardware().empty()) {
    // The config of the job that made the trace must not cost it its measured times.
    const proto::Hardware hardware = proto::find_hardware(config.hardware());
    if (!google::protobuf::util::MessageDifferencer::Equals(hardware, trace.hardware())) price(trace, hardware);
  }

  Config result = trace.settings();
  if (!config.assign().empty()) result.clear_assign();
  result.MergeFrom(config);
  result.clear_plan_file();
  if (!trace.has_hardware()) return result;
  const Config::Device device = trace.hardware().device();
  if (config.has_device() && config.device() != device) {
    throw Error(absl::StrCat("the config has device=", Config::Device_Name(config.device()),
                             ", but the rates are those of ", trace.hardware().name(),
                             ". Name a profile for that device with --hardware."));
  }
  if (device != trace.settings().device()) {
    absl::FPrintF(stderr,
                  "pipewright: the trace was recorded for a %s, whose kernels and autocast differ a little "
                  "from a %s's. For closer figures, record it with `hardware` in its config.\n",
                  Config::Device_Name(trace.settings().device()), Config::Device_Name(device));
  }
  result.set_device(device);
  return result;
}

}  // namespace pipewright::cli
