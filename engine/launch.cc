#include "pipewright/launch.h"

#include "launcher/launcher.h"

namespace pipewright {

void launch(const LaunchOptions& options) {
  if (const std::optional<Failure> failure = run_launcher_in_program(options, [] { return 0; }))
    throw Error(describe(*failure));
}

}  // namespace pipewright
