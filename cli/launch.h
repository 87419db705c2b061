#pragma once

#include "launcher/launcher.h"

namespace pipewright::cli {

// Launches a job, prints why it failed if it did, and returns the status to exit with.
int run_job(const LaunchOptions& options);

}  // namespace pipewright::cli
