#include "cli/plan_source.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <google/protobuf/util/message_differencer.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "partitioner/prices.h"
#include "pipewright/error.h"
#include "proto/config.h"
#include "proto/files.h"
#include "proto/profiles.h"

namespace pipewright::cli {
namespace {

using proto::Config;

// The current folder may be the model's own, so nothing is imported from it.
constexpr const char* kTraceModel =
    "import sys; sys.path = [folder for folder in sys.path if folder]; from pipewright._trace_model import main; "
    "main()";

// Returns the wait status. What the program prints goes to standard error, so that it cannot spoil the JSON.
int run_program(std::vector<std::string> words) {
  std::vector<char*> arguments;
  for (std::string& word : words) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  const absl::Cleanup destroy = [&] { posix_spawn_file_actions_destroy(&actions); };
  posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
  pid_t child = 0;
  if (const int error = posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ)) {
    throw Error(absl::StrCat("--model needs Python, and ", words[0], " cannot be started: ", std::strerror(error),
                             ". Name an interpreter that has Pipewright in PIPEWRIGHT_PYTHON."));
  }
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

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
  const char* python = std::getenv("PIPEWRIGHT_PYTHON");
  const int status = run_program(
      {python != nullptr ? python : "python3", "-c", kTraceModel, "--model=" + request.folder_or_hub_name,
       absl::StrCat("--sequence-length=", request.sequence_length), absl::StrCat("--batch-size=", request.batch_size),
       absl::StrCat("--ranks=", request.ranks), "--config=" + proto::to_string(config), "--output=" + file});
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
