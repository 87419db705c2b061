#include <ATen/Parallel.h>
#include <ATen/Version.h>
#include <absl/strings/str_format.h>

#include "cli/command.h"
#include "engine/device/accelerator.h"
#include "engine/memory/device_memory.h"
#include "launcher/environment.h"
#include "launcher/libtorch_version.h"
#include "pipewright/error.h"
#include "proto/units.h"

namespace pipewright::cli {
namespace {

int run_env(const Arguments& arguments) {
  if (!arguments.operands.empty()) throw Error("env takes no arguments.");
  const auto print = [](std::string_view topic, std::string_view text) { absl::PrintF("%-19s%s\n", topic, text); };
  print("Pipewright", PIPEWRIGHT_VERSION);
  print("LibTorch", loaded_libtorch_version());
  print("host", host_name());
  print("CPU", absl::StrFormat("%d threads, %s, %s", at::get_num_threads(), at::get_cpu_capability(),
                               proto::format_bytes(device_memory_bytes())));
  const Accelerator* accelerator = Accelerator::get();
  const int gpus = accelerator != nullptr ? accelerator->count() : 0;
  if (gpus == 0) print("GPU", accelerator != nullptr ? "none" : "none: this build has no CUDA");
  for (int index = 0; index < gpus; ++index) {
    const Accelerator::Gpu gpu = accelerator->describe(index);
    print(absl::StrFormat("GPU %d", index), gpu.name + ", " + proto::format_bytes(gpu.bytes));
  }
  print("back ends", accelerator != nullptr ? "Gloo, " + accelerator->versions() : "Gloo");

  absl::PrintF("\n");
  for (const std::string& line : explain_environment()) absl::PrintF("%s\n", line);
  absl::PrintF("\n");
  std::fflush(stdout);
  const LaunchSettings settings = read_launch_settings();
  const std::optional<RankEnvironment> rank = read_rank_environment();
  if (!rank) {
    print("this process", "runs alone");
    return 0;
  }
  print("this process",
        absl::StrFormat("rank %d of %d; on this machine, %d of %s", rank->rank, rank->size, rank->local_rank,
                        rank->local_size ? absl::StrCat(*rank->local_size) : "those that come"));
  print("rendezvous", rank->rendezvous ? rank->rendezvous->to_string() : "a free port that rank 0 picks");
  print("listens on", listening_address(*rank, settings.interface));
  return 0;
}

}  // namespace

Command env_command() {
  return {
      .name = "env",
      .summary = "Show versions, devices, back ends and launcher variables",
      .usage = "",
      .details = "Run it under a launcher to see what each rank would obey. It joins no job.",
      .run = run_env,
  };
}

}  // namespace pipewright::cli
