#include "launcher/cores.h"

#include <sched.h>

#include <algorithm>

namespace pipewright {

std::string allowed_cores() {
  cpu_set_t allowed;
  // The call fails on a host with more cores than the set can hold.
  const bool known = sched_getaffinity(0, sizeof allowed, &allowed) == 0;
  std::string cores(CPU_SETSIZE, 1);
  for (int core = 0; known && core < CPU_SETSIZE; ++core) cores[core] = CPU_ISSET(core, &allowed) ? 1 : 0;
  return cores;
}

int share_of_threads(int threads, const std::string& own, std::span<const std::string> all) {
  int allowed = 0;
  double share = 0;
  for (size_t core = 0; core < own.size(); ++core) {
    if (own[core] == 0) continue;
    ++allowed;
    share += 1.0 / static_cast<double>(std::ranges::count(all, 1, [&](const std::string& one) { return one[core]; }));
  }
  constexpr double kRounding = 1e-6;
  return std::max(1, static_cast<int>(std::min(threads, allowed) * share / allowed + kRounding));
}

}  // namespace pipewright
