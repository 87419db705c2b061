#pragma once

#include <absl/flags/declare.h>

#include <optional>

#include "engine/launch/launcher.h"

ABSL_DECLARE_FLAG(std::optional<int>, n);

namespace pipewright::cli {

// Launches a job, prints why it failed if it did, and returns the status to exit with.
int run_job(const LaunchOptions& options);

}  // namespace pipewright::cli
