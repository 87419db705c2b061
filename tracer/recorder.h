// The recorder turns one call of a step function into a graph.
//
// Tensors that do not depend on a parameter are *known*: their operators run for real, so the program may read them and
// branch on them. Any other operator becomes a node, and returns placeholders.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "pipewright/batch.h"
#include "tracer/recording.h"
#include "tracer/script.h"
#include "tracer/step_context.h"

namespace pipewright {

// A ReadValue gives the contents of a value of the recording in progress, when the program asks for them. `live` are
// the values that it may still use.
using ReadValue = std::function<at::Tensor(ValueId value, std::span<const ValueId> live)>;

// Fills `recording`, which has its random key and nothing else, and `script` unless that is null.
void record(const detail::BoundMicrobatch& microbatch, StepContext& context, const ReadValue& read,
            Recording& recording, Script* script = nullptr);

// Has `hook` see the gradients of activations, as they are now, of the step function that this thread is in. If there
// are several, none may have been used yet. Returns a group, whose further hooks will run on the same stage.
int record_hook(const Tensors& activations, GradientHook hook, std::optional<int> group = std::nullopt);

}  // namespace pipewright
