// The store through which ranks find each other, and tell the launcher why they failed.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "engine/launch/environment.h"

namespace c10d {
class TCPStore;
}

namespace pipewright {

struct FailureReport {
  int rank;
  std::string message;
};

// Serves a c10d::TCPStore on a free port. The store has no authentication, so it listens on loopback alone.
class JobStore {
 public:
  JobStore();
  ~JobStore();

  RankEnvironment environment_of(int rank, int size) const;
  std::optional<FailureReport> first_report() const;

 private:
  std::unique_ptr<c10d::TCPStore> store_;
};

// For a rank that is about to exit with an error. The launcher prints the first report of a job, once and after all
// other output. Returns false if the launcher cannot be reached; the message is then the caller's to print.
bool report_failure(const RankEnvironment& environment, std::string_view message);

}  // namespace pipewright
