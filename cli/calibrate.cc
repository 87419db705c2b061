#include "engine/calibration/calibrate.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include <filesystem>

#include "cli/command.h"
#include "cli/flags.h"
#include "cli/launch.h"
#include "engine/device/accelerator.h"
#include "engine/device/rank_device.h"
#include "launcher/environment.h"
#include "pipewright/error.h"
#include "pipewright/world.h"
#include "proto/files.h"

namespace pipewright::cli {
namespace {

// A profile may have been edited by hand, so only a file that is named is replaced.
std::filesystem::path output_file() {
  const std::string named = absl::GetFlag(FLAGS_output);
  const std::filesystem::path file = named.empty() ? "hardware.txtpb" : named;
  std::error_code error;
  if (named.empty() && std::filesystem::exists(file, error))
    throw Error("hardware.txtpb exists already. Name it with --output to replace it, or name another file.");
  if (std::filesystem::is_directory(file, error) ||
      !std::filesystem::is_directory(std::filesystem::absolute(file).parent_path(), error))
    throw Error(absl::StrCat("cannot write ", file.string(), ". Give --output a file in a folder that exists."));
  return file;
}

int start_ranks(const Arguments& arguments) {
  output_file();
  proto::Config config = read_config();
  choose_devices(config);
  const int usual = config.device() == proto::Config::GPU ? Accelerator::get()->count() : 2;
  std::vector<std::string> command = arguments.all;
  command.insert(command.begin(), std::filesystem::read_symlink("/proc/self/exe").string());
  return run_job({.ranks = static_cast<int>(within("-n", absl::GetFlag(FLAGS_n).value_or(usual), kMostRanks)),
                  .command = command});
}

int run_rank() {
  const World world = World::join();
  const std::filesystem::path file = world.rank() == 0 ? output_file() : "";
  const proto::Hardware hardware = calibrate(job_of(world), read_config());
  if (world.rank() != 0) return 0;
  proto::save(hardware, file);
  absl::PrintF("Wrote %1$s. Plan with it by --hardware %1$s, or by hardware=%1$s in a config.\n", file.string());
  return 0;
}

int run_calibrate(const Arguments& arguments) {
  if (!arguments.operands.empty())
    throw Error(absl::StrCat("calibrate takes only flags, but was given ", arguments.operands[0],
                             ". Name the file with --output."));
  const std::optional<RankEnvironment> rank = read_rank_environment();
  return rank && (rank->size > 1 || rank->launcher == Launcher::kPipewright) ? run_rank() : start_ranks(arguments);
}

}  // namespace

Command calibrate_command() {
  return {
      .name = "calibrate",
      .summary = "Measure this machine, and write a hardware profile",
      .usage = "[-n N] [--output FILE]",
      .details =
          "Starts N ranks, which should be as many as a job has on this machine: by default one for each GPU, or\n"
          "two without any. It writes hardware.txtpb unless --output names another file. Under a launcher that\n"
          "spans machines, it also measures the link between them. Of the config, it reads only `device`.",
      .flags = {{FLAGS_n, "N"}, {FLAGS_output, "FILE"}, {FLAGS_config, "CONFIG"}},
      .run = run_calibrate,
  };
}

}  // namespace pipewright::cli
