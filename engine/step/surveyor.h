// The surveyor records one microbatch of each size that a layout may ask for, and traces it at each tensor-parallel
// degree; see partitioner/survey.h. Operators are tried on the meta device, so it needs no weights and does no real
// work.
#pragma once

#include "engine/step/recorded_step.h"
#include "proto/trace.pb.h"

namespace pipewright {

struct SurveyRequest {
  StepRequest step;
  const proto::Config& config;  // These are the settings as the program gave them, and the device.
  const proto::Hardware& hardware;
  std::optional<int> ranks;
  const Optimizers& optimizers;
};

// Returns nothing if the batch has no rows. The call is collective, and the mesh must have one replica. Only rank 0
// gets the trace's contents.
std::optional<proto::Trace> survey(ParameterStore& store, Compiler& compiler, const CallScope& scope,
                                   const SurveyRequest& request);

// Surveys the step, and gives the mesh the fastest layout that fits, unless the batch has no rows. `config` is as the
// program gave it. The call is collective.
void choose_layout(ParameterStore& store, Compiler& compiler, const CallScope& scope, const StepRequest& step,
                   proto::Config config, const Optimizers& optimizers);

}  // namespace pipewright
