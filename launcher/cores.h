// These functions divide a host's cores among its ranks.
#pragma once

#include <span>
#include <string>

namespace pipewright {

// Returns a byte for each core of this host, which is 1 if this process may run there.
std::string allowed_cores();

// Returns this rank's number of threads. `all` has the allowed cores of every rank on this host, `own` among them. Each
// core counts in equal parts for the ranks that may use it, so a rank that its launcher has bound keeps all of its own.
// `threads` is what LibTorch would use alone, which leaves hyperthreads out.
int share_of_threads(int threads, const std::string& own, std::span<const std::string> all);

}  // namespace pipewright
