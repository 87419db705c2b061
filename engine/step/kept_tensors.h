// An activation that the program still has when the step has been recorded becomes one more output of its graph, and
// is given that output's contents. So a forward hook's statistic, or a recurrent layer's state, is real after the step.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <string>

#include "engine/runtime/microbatch.h"
#include "engine/transport/group.h"
#include "tracer/recording.h"

namespace pipewright {

// Drops the kept tensors that the program has let go of since. Returns whether any is left.
bool forget_dropped(Recording& recording);

// The recording of the whole batch never runs, so what the program keeps of it gets the values of a microbatch.
void hand_over_kept(Recording& whole, Recording& microbatch);

// Adds an output for each value that any rank of the replica keeps. The call is collective.
void add_kept_outputs(Group& replica, std::deque<Recording>& recordings);

bool is_kept_output(const std::string& name);

// Gives the contents of such an output, which has that type in its graph, to the tensors that await them. They go to
// `device`, or else stay on the device that the program saw them on.
void fill_kept(std::span<const KeptTensor> kept, const std::string& output, const TensorType& type,
               const at::Tensor& contents, std::optional<at::Device> device);

// A hook may use an activation that it has kept, so this has the rank that computes one fill it before the backward.
void fill_kept_for_hooks(Microbatch& microbatch);

}  // namespace pipewright
