// A hook on an activation becomes a node that hands the activation on as it is. Its backward calls the program, on the
// rank and at the time at which the gradient is there. Being a function's node, it is opaque to every pass.
#pragma once

#include "tensors/model_tensors.h"
#include "tracer/recording.h"

namespace pipewright {

// Adds the nodes of the recording's hooks. Each comes between its values and all their uses, also those that came
// before the hook was registered. So call it once the recording is complete, and will not be read any more.
void insert_hooks(Recording& recording);

// Throws an Error if the loss has been derived in such a way that the microbatch's backward passes a hook by.
void check_hooks_are_reached(const Recording& recording, const ModelTensors& model);

}  // namespace pipewright
