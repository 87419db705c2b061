#include "engine/device/nccl_settings.h"

#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

namespace pipewright {
namespace {

namespace fs = std::filesystem;

// NCCL takes all that comes before a line's first equals sign as the name, spaces included.
bool sets(const fs::path& conf_file, const std::string& name) {
  std::ifstream lines(conf_file);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(name + "=")) return true;
  }
  return false;
}

}  // namespace

std::vector<fs::path> nccl_conf_files() {
  std::vector<fs::path> files;
  if (const char* named = std::getenv("NCCL_CONF_FILE"); named != nullptr && *named != '\0') {
    files.emplace_back(named);
  } else if (const passwd* user = getpwuid(getuid())) {
    // NCCL finds the home folder this way, and not by HOME.
    files.push_back(fs::path(user->pw_dir) / ".nccl.conf");
  }
  files.emplace_back("/etc/nccl.conf");
  return files;
}

void set_nccl_defaults(const std::string& interface, const std::vector<fs::path>& conf_files) {
  const auto set_default = [&](const std::string& name, const std::string& value) {
    if (std::ranges::none_of(conf_files, [&](const fs::path& file) { return sets(file, name); }))
      setenv(name.c_str(), value.c_str(), /*overwrite=*/0);
  };
  // By default NCCL skips the loopback interface, and may pick a different interface from the job's.
  set_default("NCCL_SOCKET_IFNAME", "=" + interface);
  // Without this a GPU may start the kernels of several communicators in any order, and two GPUs can then deadlock.
  set_default("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  // c10d would ask for a dump through the store, under a key that outlasts a restart, and wait a minute for it.
  set_default("TORCH_NCCL_DUMP_ON_TIMEOUT", "0");
  set_default("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0");
}

}  // namespace pipewright
