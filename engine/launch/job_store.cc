#include "engine/launch/job_store.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <arpa/inet.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <system_error>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "pipewright/error.h"

namespace pipewright {
namespace {

constexpr const char* kLoopback = "127.0.0.1";
constexpr const char* kReportKey = "launch/first_report";  // Holds "<rank> <message>".

// Left to itself, TCPStore would listen on every interface.
c10d::TCPStoreOptions bind_free_port() {
  sockaddr_in address{.sin_family = AF_INET, .sin_port = 0, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof address;
  const int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (listener < 0 || bind(listener, generic, length) != 0 || getsockname(listener, generic, &length) != 0) {
    const std::string reason = std::generic_category().message(errno);
    if (listener >= 0) close(listener);
    throw Error(absl::StrCat("cannot open a port on ", kLoopback, ": ", reason, ". Is the loopback interface up?"));
  }
  return {.port = ntohs(address.sin_port), .isServer = true, .waitWorkers = false, .masterListenFd = listener};
}

}  // namespace

JobStore::JobStore() : store_(std::make_unique<c10d::TCPStore>(kLoopback, bind_free_port())) {}

JobStore::~JobStore() = default;

RankEnvironment JobStore::environment_of(int rank, int size) const {
  return {.rank = rank,
          .size = size,
          .local_rank = rank,
          .local_size = size,
          .store_host = kLoopback,
          .store_port = store_->getPort()};
}

std::optional<FailureReport> JobStore::first_report() const {
  if (!store_->check({kReportKey})) return std::nullopt;
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(store_->get_to_str(kReportKey), absl::MaxSplits(' ', 1));
  FailureReport report{.message = parts.second};
  if (!absl::SimpleAtoi(parts.first, &report.rank)) return std::nullopt;
  return report;
}

bool report_failure(const RankEnvironment& environment, std::string_view message) {
  try {
    c10d::TCPStore store(environment.store_host,
                         {.port = environment.store_port, .waitWorkers = false, .timeout = std::chrono::seconds(2)});
    const std::string report = absl::StrCat(environment.rank, " ", message);
    store.compareSet(kReportKey, {}, {report.begin(), report.end()});
    return true;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace pipewright
