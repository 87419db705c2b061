// These functions save a run and resume it; checkpoint/folder.h describes the files. Both calls are collective, and
// make their own agreement. `claim` may hold a failure already.
#pragma once

#include <filesystem>
#include <optional>

#include "checkpoint/folder.h"
#include "engine/step/stepper.h"
#include "pipewright/checkpoint.h"

namespace pipewright {

void save_checkpoint(ParameterStore& store, const Stepper& stepper, Claim claim, const std::filesystem::path& folder,
                     const Optimizers& optimizers, const CheckpointOptions& options, const Damaged& damaged);
std::optional<Resumed> resume(ParameterStore& store, Stepper& stepper, Claim claim, const std::filesystem::path& folder,
                              const Optimizers& optimizers, Damaged& damaged);

// Returns the config as text, without the fields that have no bearing on a plan.
std::string planning_settings(proto::Config config);

}  // namespace pipewright
