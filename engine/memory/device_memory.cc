#include "engine/memory/device_memory.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>

namespace pipewright {

int64_t device_memory_bytes() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto obey = [&](const std::filesystem::path& file) {
    if (int64_t limit = 0; std::ifstream(file) >> limit && limit > 0) bytes = std::min(bytes, limit);
  };
  // Each line is "id:controllers:path". Version 2 names no controllers, and every group above has a say too.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    std::filesystem::path folder = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    const char* name = unified ? "memory.max" : "memory.limit_in_bytes";
    obey(folder / name);
    for (const auto& part :
         std::filesystem::path(line.substr(line.find(':', line.find(':') + 1) + 1)).relative_path()) {
      obey((folder /= part) / name);
    }
  }
  return bytes;
}

}  // namespace pipewright
