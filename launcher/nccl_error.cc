#include "launcher/nccl_error.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include <array>
#include <string>
#include <utility>

namespace pipewright {
namespace {

using Kind = NcclError::Kind;

// The first phrase that is found decides. A bare "timed out" would also match a socket's error, and a kernel's.
constexpr auto kPhrases = std::to_array<std::pair<std::string_view, Kind>>({
    {"ncclRemoteError", Kind::kRemote},
    {"ncclSystemError", Kind::kSystem},
    {"collective operation timeout", Kind::kTimeout},
    {"NCCL timeout in", Kind::kTimeout},
    {"wait timeout after", Kind::kTimeout},  // The store has waited for another rank's address.
    {"is setting up NCCL communicator", Kind::kRemote},
});

std::string_view advice_on(Kind kind) {
  switch (kind) {
    case Kind::kTimeout:
      return "NCCL waited too long for another rank. If that rank is slow rather than stuck, raise timeout_seconds.";
    case Kind::kRemote:
      return "NCCL lost its connection to another rank. Check the network between the machines.";
    case Kind::kSystem:
      return "a system call of NCCL's failed. Check NCCL_SOCKET_IFNAME, the size of /dev/shm and `ulimit -l`, or run "
             "with NCCL_DEBUG=INFO.";
    case Kind::kLocal:
      break;
  }
  return "NCCL or the GPU failed. For details, run with NCCL_DEBUG=INFO.";
}

}  // namespace

NcclError::NcclError(Kind kind, std::string_view detail)
    : Error(absl::StrCat(advice_on(kind), " (", detail, ")")), kind_(kind) {}

NcclError NcclError::from_c10d(std::string_view text) {
  // An error that wraps another has that one's backtrace in its text.
  text = absl::StripAsciiWhitespace(text.substr(0, text.find("\nException raised from")));
  const std::string line = absl::StrReplaceAll(text, {{"\n", " "}});
  for (const auto& [phrase, kind] : kPhrases) {
    if (absl::StrContains(line, phrase)) return {kind, line};
  }
  return {Kind::kLocal, line};
}

}  // namespace pipewright
